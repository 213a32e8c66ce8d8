// Time passes only when a test moves the host's clock. A kernel starts when both the host and its
// stream have reached it, and an event is complete once the host's clock has passed it. Either
// takes `latency` to get from the host to the device.
#include "runtime.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

struct Graph : std::vector<std::pair<std::string, double>> {
  // As torch's own CUPTI monitor warns, a graph that was captured with calls traced gives no more
  // kernel records once that tracing has been turned off.
  long traced_in = call_tracing_period();
  bool gives_records() const { return traced_in < 0 || traced_in == call_tracing_period(); }
};

struct Stream {
  int device;
  double busy_until = 0;
  bool capturing = false;
  bool capture_broken = false;
  std::thread::id capturer;
};

struct Event {
  int device;
  bool timing;
  bool recorded = false;
  bool captured = false;
  bool destroyed = false;
  double time = 0;
  long asked_at = -1;  // the number of launches and records at its last query
  int queries = 0;
};

namespace {

constexpr int kInvalidHandle = 400, kIllegalAddress = 700, kCaptureUnsupported = 900;
constexpr int kGlobalMode = 0, kRelaxedMode = 2;
// A host that asks this often about one event, and enqueues nothing meanwhile, is waiting for it.
constexpr int kQueriesOfAWait = 16;

struct Machine {
  std::recursive_mutex mutex;
  double now = 0;
  double latency = 0;
  double launch_time = 0;  // the host spends this before each launch
  long enqueued = 0;
  bool keeps_up = true;  // every event is complete as soon as it is recorded
  bool faulted = false;
  bool exiting = false;
  pid_t process = getpid();
  std::deque<Stream> streams{{0}, {1}};
  std::deque<Event> events;
  std::map<std::string, long> counts;
  std::string violations;
  std::deque<Graph> graphs;  // a capture fills the last
  bool ignores_modes = false;
  bool used[kDevices] = {};
};

Machine& machine = *new Machine;
thread_local int current_device = 0;
thread_local int capture_mode = kGlobalMode;

int violation(const char* what, int error = kInvalidHandle) {
  machine.violations += std::string(what) + "\n";
  return error;
}

// Every call that reaches the device begins with one.
struct Call {
  explicit Call(const char* name) : lock(machine.mutex) {
    if (machine.exiting || machine.process != getpid()) {
      std::fprintf(stderr, "%s in a forked child, or after the runtime has shut down\n", name);
      std::_Exit(99);
    }
    ++machine.counts[name];
    if (machine.faulted) ++machine.counts["after fault"];
  }

  std::lock_guard<std::recursive_mutex> lock;
};

#define BEGIN(name)      \
  const Call call(name); \
  if (machine.faulted) return kIllegalAddress

Stream& resolve(Stream* stream) { return stream ? *stream : machine.streams[current_device]; }
bool is_complete(const Event& event) { return machine.keeps_up || event.time <= machine.now; }

// A "potentially unsafe" call breaks this thread's capture, and in global mode any other's.
int check_unsafe_call() {
  int error = 0;
  for (Stream& stream : machine.streams) {
    if (!stream.capturing || (capture_mode == kRelaxedMode && !machine.ignores_modes)) continue;
    if (capture_mode == kGlobalMode || machine.ignores_modes ||
        stream.capturer == std::this_thread::get_id()) {
      stream.capture_broken = true;
      error = violation("an unsafe call during a capture", kCaptureUnsupported);
    }
  }
  return error;
}

int check_readable(const Event& event) {
  if (event.destroyed) return violation("a destroyed event was read");
  if (event.captured) return violation("a captured event was read");
  return check_unsafe_call();
}

[[maybe_unused]] const int on_exit = std::atexit([] { machine.exiting = true; });

double next_start(const Stream& stream) {
  return std::max(machine.now + machine.latency, stream.busy_until);
}

std::uint32_t trace_launch(const std::string& name, bool by_driver) {
  if (name == "copy") return trace_call(by_driver ? "cuMemcpyAsync" : "cudaMemcpyAsync_v3020");
  if (name == "fill") return trace_call(by_driver ? "cuMemsetD8" : "cudaMemsetAsync_v3020");
  return trace_call(by_driver ? "cuLaunchKernel" : "__cudaLaunchKernel_v13000");
}

void run(Stream& stream, const Graph::value_type& work, double start, std::uint32_t launch,
         std::uint64_t node, bool gives_record = true) {
  const double end = start + work.second;
  stream.busy_until = std::max(stream.busy_until, end);
  machine.used[stream.device] = true;
  ++machine.enqueued;
  const auto is_it = [&](const Stream& each) { return &each == &stream; };
  const int number = std::ranges::find_if(machine.streams, is_it) - machine.streams.begin();
  if (gives_record) trace_work(work.first, launch, stream.device, number, start, end, node);
}

}  // namespace

SimLock::SimLock() { machine.mutex.lock(); }
SimLock::~SimLock() { machine.mutex.unlock(); }
double sim_now() { return machine.now; }
bool sim_has_passed(double time) { return machine.keeps_up || time <= machine.now; }
void sim_tally(const char* name) { ++machine.counts[name]; }

extern "C" {

int API(GetDeviceCount)(int* count) { return *count = kDevices, 0; }
int API(GetDevice)(int* device) { return *device = current_device, 0; }
int API(GetLastError)() { return 0; }

int API(SetDevice)(int device) {
  const std::lock_guard lock(machine.mutex);
  ++machine.counts["contexts on " + std::to_string(device)];
  current_device = device;
  return 0;
}

int API(ThreadExchangeStreamCaptureMode)(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

int API(StreamCreateWithPriority)(Stream** stream, unsigned, int) {
  BEGIN("new streams");
  *stream = &machine.streams.emplace_back(Stream{current_device});
  return 0;
}

int API(StreamIsCapturing)(Stream* stream, int* status) {
  BEGIN("capture checks");
  *status = resolve(stream).capturing;
  return 0;
}

int API(StreamWaitEvent)(Stream* stream, Event* event, unsigned) {
  BEGIN("stream waits");
  resolve(stream).busy_until = std::max(resolve(stream).busy_until, event->time);
  return 0;
}

int API(StreamSynchronize)(Stream* stream) {
  BEGIN("synchronizations");
  machine.now = std::max(machine.now, resolve(stream).busy_until);
  return check_unsafe_call();
}

int API(DeviceSynchronize)() {
  BEGIN("synchronizations");
  for (const Stream& stream : machine.streams) {
    if (stream.capturing) return violation("a device was synchronized during a capture");
    machine.now = std::max(machine.now, stream.busy_until);
  }
  return 0;
}

int API(EventCreateWithFlags)(Event** event, unsigned flags) {
  BEGIN("new events");
  *event = &machine.events.emplace_back(Event{current_device, !(flags & kDisableTiming)});
  return 0;
}

int API(EventDestroy)(Event* event) {
  if (machine.faulted) return violation("an event was destroyed after a fault");
  BEGIN("destroyed events");
  event->destroyed = true;
  return 0;
}

int API(EventRecord)(Event* event, Stream* handle) {
  // Autograd's own events have no timing, and are counted apart.
  BEGIN(event->timing ? "records" : "untimed records");
  const Stream& stream = resolve(handle);
  if (event->destroyed) return violation("a destroyed event was recorded");
  if (event->device != stream.device) return violation("an event was recorded on another device");
  if (event->timing && stream.capturing) violation("a timing event was captured into a graph");
  event->recorded = true;
  event->captured = stream.capturing;
  event->time = next_start(stream);
  ++machine.enqueued;
  return 0;
}

int API(EventQuery)(Event* event) {
  BEGIN("queries");
  if (const int error = check_readable(*event)) return error;
  if (is_complete(*event)) return 0;
  if (std::exchange(event->asked_at, machine.enqueued) != machine.enqueued) event->queries = 0;
  if (++event->queries < kQueriesOfAWait || std::isinf(event->time)) return kNotReady;
  ++machine.counts["synchronizations"];
  return machine.now = event->time, 0;
}

int API(EventSynchronize)(Event* event) {
  BEGIN("synchronizations");
  if (std::isinf(event->time)) return violation("the host waited for ever");
  machine.now = std::max(machine.now, event->time);
  return check_readable(*event);
}

int API(EventElapsedTime)(float* milliseconds, Event* start, Event* end) {
  BEGIN("subtractions");
  for (const Event* event : {start, end}) {
    if (const int error = check_readable(*event)) return error;
    if (!event->timing || !event->recorded) return violation("an event has no timestamp");
    if (!is_complete(*event)) return violation("an event was subtracted too early", kNotReady);
  }
  if (start->device != end->device) return violation("events of two devices were subtracted");
  *milliseconds = static_cast<float>(end->time - start->time);
  return 0;
}

int DRIVER(StreamGetCaptureInfo_v2)(Stream* stream, int* status, void*, Graph** graph, void*,
                                    void*) {
  BEGIN("capture checks");
  if ((*status = resolve(stream).capturing)) *graph = &machine.graphs.back();
  return 0;
}

int DRIVER(GraphGetNodes)(Graph* graph, void*, std::size_t* count) {
  return *count = graph->size(), 0;
}

#ifdef STAND_IN
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = *greatest = 0; }
const char* cudaGetErrorString(int) { return "an illegal memory access was encountered"; }

// From the driver, which this library also poses as.
int cuDevicePrimaryCtxGetState(int device, unsigned*, int* active) {
  const std::lock_guard lock(machine.mutex);
  *active = machine.counts["contexts on " + std::to_string(device)] > 0 || machine.used[device];
  return 0;
}
#endif

// The tests' controls.

int sim_launch(Stream* handle, double milliseconds, const char* name, bool by_driver) {
  const std::lock_guard lock(machine.mutex);
  if (machine.faulted) return kIllegalAddress;
  Stream& stream = resolve(handle);
  const Graph::value_type work{name, milliseconds};
  machine.now += machine.launch_time;
  const std::uint32_t launch = trace_launch(name, by_driver);
  stream.capturing ? machine.graphs.back().push_back(work)
                   : run(stream, work, next_start(stream), launch, 0);
  return 0;
}

// For work whose times are given, as by a trace.
void sim_launch_at(Stream* handle, double start, double end, const char* name, bool by_driver) {
  const std::lock_guard lock(machine.mutex);
  run(resolve(handle), {name, end - start}, start, trace_launch(name, by_driver), 0);
}

void sim_hold_until(Stream* handle, double time) {
  const std::lock_guard lock(machine.mutex);
  resolve(handle).busy_until = std::max(resolve(handle).busy_until, time);
}

// Graphs are numbered from 1 as they are captured. All nodes of a replay share one launch.
long sim_last_graph() { return machine.graphs.size(); }

void sim_replay_on(Stream* handle, int graph) {
  const std::lock_guard lock(machine.mutex);
  const std::uint32_t launch = trace_call("cudaGraphLaunch_v10000");
  std::uint64_t node = std::uint64_t{1000u + graph} << 32;
  Stream& stream = resolve(handle);
  const Graph& nodes = machine.graphs.at(graph - 1);
  for (const auto& work : nodes) {
    run(stream, work, next_start(stream), launch, node++, nodes.gives_records());
  }
}

// Ending a capture returns an error if something broke it.
int sim_set_capturing(Stream* stream, bool on) {
  const std::lock_guard lock(machine.mutex);
  if (on) machine.graphs.emplace_back();
  machine.used[current_device] |= on;
  const bool broken = !on && stream->capture_broken;
  *stream = {stream->device, stream->busy_until, on, false, std::this_thread::get_id()};
  return broken;
}

// Lets every stream finish, and then `milliseconds` more go by.
void sim_idle(double milliseconds) {
  const std::lock_guard lock(machine.mutex);
  for (const Stream& stream : machine.streams) {
    machine.now = std::max(machine.now, stream.busy_until);
  }
  machine.now += milliseconds;
}

// Moves the host's clock, whatever the streams are doing, and returns its milliseconds.
double sim_host_takes(double milliseconds) {
  const std::lock_guard lock(machine.mutex);
  return machine.now += milliseconds;
}

// Without the lock, since the thread that delivers records may ask while a launch holds it.
std::uint64_t sim_host_nanoseconds() { return std::llround(1e9 + machine.now * 1e6); }

void sim_set_delays(double launch_time, double latency) {
  machine.launch_time = launch_time;
  machine.latency = latency;
}

void sim_reset() {
  for (Stream& stream : machine.streams) stream.busy_until = 0;
  machine.now = 0;
  sim_set_delays(0, 0);
  machine.keeps_up = true;
  machine.faulted = machine.ignores_modes = false;
  std::ranges::fill(machine.used, false);
  machine.counts.clear();
  machine.violations.clear();
}

void sim_complete_late() { machine.keeps_up = false; }
void sim_ignore_modes() { machine.ignores_modes = true; }
bool sim_has_context(int device) { return machine.used[device]; }
bool sim_is_faulted() { return machine.faulted; }
void sim_violate(const char* what) { violation(what); }
void sim_fault() { machine.faulted = true; }
long sim_count(const char* name) { return machine.counts[name]; }
const char* sim_violations() { return machine.violations.c_str(); }
}

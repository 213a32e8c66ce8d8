// A strict stand-in for CUPTI's activity interface. What the real one would get wrong in silence is
// a violation here. Calls' records and the device's records go to buffers of their own.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <map>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "core/clock.h"
#include "runtime.h"

namespace {

using std::size_t, std::uint32_t, std::uint64_t, std::uint8_t;
using Lend = void (*)(uint8_t**, size_t*, size_t*);
using Take = void (*)(void*, uint32_t, uint8_t*, size_t, size_t);

constexpr uint32_t kCopy = 1, kFill = 2, kDriver = 4, kRuntime = 5, kKernel = 10, kLink = 39,
                   kPadding = 77;

// The calls of the driver and of the runtime, by their ids. The first two launch nothing.
constexpr uint32_t kDriverDomain = 1, kRuntimeDomain = 2;
const std::vector<std::string> kCalls[] = {
    {},
    {"", "cuInit", "cuGraphMemsetNodeGetParams", "cuLaunchKernel", "cuMemcpyAsync", "cuMemsetD8"},
    {"", "cudaEventRecord_v3020", "cudaGraphAddMemcpyNode_v10000", "cudaMemcpyAsync_v3020",
     "cudaMemsetAsync_v3020", "cudaGraphLaunch_v10000", "__cudaLaunchKernel_v13000"}};

// Records have sizes that no reader could guess.
size_t size_of(uint32_t kind) { return kind == kKernel ? 232 : kind == kLink ? 24 : 104; }

struct Buffer {
  uint8_t* bytes = nullptr;
  size_t size = 0;
  size_t used = 0;
  Take owner = nullptr;
  std::vector<std::pair<uint8_t*, double>> ends;  // of its work
  size_t records = 0;
};

struct Library {
  pid_t process = getpid();
  Lend lend = nullptr;
  Take take = nullptr;
  std::set<uint32_t> kinds;
  std::set<std::pair<uint32_t, uint32_t>> calls;  // by domain and id
  long calls_turned_off = 0;
  Buffer open[2];
  std::vector<Buffer> full;
  uint32_t correlation = 0xFFFFFF00;  // it wraps around soon
  size_t dropped = 0;
  std::set<std::string> names;
  std::map<std::string, long> settings;
  std::set<uint8_t*> others_buffers;
};

Library& cupti = *new Library;
thread_local std::map<uint32_t, std::vector<uint64_t>> ids;

struct Call : SimLock {
  explicit Call(const char* name) {
    if (cupti.process != getpid()) std::_Exit(99);
    sim_tally(name);
  }
};

template <class T>
void put(uint8_t* record, size_t offset, T value) {
  std::memcpy(record + offset, &value, sizeof value);
}

// Records have nanoseconds since 1970, until Kineto registers the processor's counter for good.
const uint64_t first_nanosecond = std::chrono::system_clock::now().time_since_epoch().count();
const uint64_t first_cycle = flopsx::clock::cycles();

uint64_t timestamp(double milliseconds) {
  if (std::isinf(milliseconds)) return 0;
  if (!cupti.settings["cycles"]) return first_nanosecond + std::llround(milliseconds * 1e6);
  static const double rate = 1e-3 / flopsx::clock::seconds_per_cycle();
  return first_cycle + std::llround(milliseconds * rate);
}

uint32_t version() { return cupti.settings["version"] ? cupti.settings["version"] : 130001; }

bool is_finished(const Buffer& buffer) {
  return std::ranges::all_of(buffer.ends, [](auto& end) { return sim_has_passed(end.second); });
}

void deliver(bool forced) {
  std::vector<Buffer> ready, kept;
  for (Buffer& buffer : cupti.full)
    (forced || is_finished(buffer) ? ready : kept).push_back(buffer);
  cupti.full = kept;
  if (cupti.settings["reorder"]) std::ranges::reverse(ready);
  for (Buffer& buffer : ready) {
    for (auto& [record, end] : buffer.ends) {
      if (!sim_has_passed(end)) put<uint64_t>(record, 24, 0);
    }
    if (buffer.owner != cupti.take) sim_violate("a buffer went to a client that did not lend it");
    std::thread(cupti.take, nullptr, 0, buffer.bytes, buffer.size, buffer.used).join();
  }
}

// Null if the record is dropped.
uint8_t* new_record(uint32_t kind, bool of_device) {
  Buffer& buffer = cupti.open[of_device];
  const auto most = static_cast<size_t>(cupti.settings["records a buffer"]);
  if (buffer.bytes &&
      (buffer.used + size_of(kind) > buffer.size || (most && buffer.records == most))) {
    cupti.full.push_back(std::exchange(buffer, {}));
    if (!cupti.settings["late"]) deliver(false);
  }
  if (!buffer.bytes) {
    size_t most_records = 0;
    cupti.lend(&buffer.bytes, &buffer.size, &most_records);
    buffer.owner = cupti.take;
    if (reinterpret_cast<std::uintptr_t>(buffer.bytes) % 8) sim_violate("a buffer is not aligned");
    if (!buffer.bytes && version() < 27) sim_violate("CUPTI crashed, as it was refused a buffer");
  }
  if (!buffer.bytes || (of_device && cupti.settings["drop"] > 0 && cupti.settings["drop"]--)) {
    return ++cupti.dropped, nullptr;
  }
  uint8_t* record = buffer.bytes + buffer.used;
  buffer.used += size_of(kind);
  ++buffer.records;
  put(record, 0, kind);
  return record;
}

int trace(uint32_t domain, uint32_t id, bool on) {
  const Call call("cupti calls");
  if (on && id <= 2) sim_violate("a call that launches nothing was traced");
  if (on) cupti.calls.emplace(domain, id);
  if (!on) cupti.calls_turned_off += cupti.calls.erase({domain, id});
  return 0;
}

void lend_others(uint8_t** buffer, size_t* size, size_t* most) {
  cupti.others_buffers.insert(*buffer = static_cast<uint8_t*>(std::calloc(*size = 1 << 16, 1)));
  *most = 0;
}

void take_others(void*, uint32_t, uint8_t* buffer, size_t, size_t used) {
  if (!cupti.others_buffers.erase(buffer)) return;
  for (uint32_t kind = 0, at = 0; at < used; at += size_of(kind)) {
    std::memcpy(&kind, buffer + at, sizeof kind);
    cupti.settings["seen by the other client"] += kind == kKernel;
  }
  std::free(buffer);
}

}  // namespace

uint32_t trace_call(const char* name) {
  const uint32_t correlation = ++cupti.correlation;
  // A call of the runtime has a record, and a link, only if the runtime is traced.
  const uint32_t domain = std::strstr(name, "cuda") ? kRuntimeDomain : kDriverDomain;
  const uint32_t of_call = domain == kRuntimeDomain ? kRuntime : kDriver;
  const uint32_t call = std::ranges::find(kCalls[domain], name) - kCalls[domain].begin();
  if (!cupti.calls.contains({domain, call}) && !cupti.kinds.contains(of_call)) return correlation;
  for (const auto& [kind, stack] : ids) {
    if (stack.empty() || !cupti.kinds.contains(kLink)) continue;
    if (cupti.take == take_others) sim_violate("the other client saw an id that was left pushed");
    if (uint8_t* link = new_record(kLink, false)) {
      put(link, 4, kind), put(link, 8, stack.back()), put(link, 16, correlation);
    }
  }
  new_record(kPadding, false);
  if (uint8_t* record = new_record(of_call, false)) {
    put(record, 4, call), put(record, 32, correlation);
    put(record, 8, timestamp(sim_now())), put(record, 16, timestamp(sim_now()));
  }
  return correlation;
}

long call_tracing_period() { return cupti.calls.empty() ? -1 : cupti.calls_turned_off; }

void trace_work(const std::string& name, uint32_t correlation, int device, int stream, double start,
                double end, uint64_t node) {
  const uint32_t kind = name == "copy" ? kCopy : name == "fill" ? kFill : kKernel;
  uint8_t* record = cupti.kinds.contains(kind) ? new_record(kind, true) : nullptr;
  if (!record) return;
  const bool has_no_times = cupti.settings["no times"] > 0 && cupti.settings["no times"]--;
  if (!has_no_times) put(record, 16, timestamp(start)), put(record, 24, timestamp(end));
  cupti.open[true].ends.emplace_back(record, end);
  put(record, kind == kKernel ? 40 : 32, device);
  put(record, kind == kKernel ? 48 : 40, stream);
  put(record, kind == kKernel ? 92 : 44, correlation);
  put(record, kind == kKernel ? 144 : 64, node);
  if (kind == kKernel) put(record, 104, cupti.names.insert(name).first->c_str());
}

extern "C" {

int cuptiGetVersion(uint32_t* number) { return *number = version(), 0; }

int cuptiGetTimestamp(uint64_t* now) {
  const SimLock lock;
  return *now = timestamp(sim_now()), 0;
}

int cuptiGetCallbackName(uint32_t domain, uint32_t id, const char** name) {
  if (domain >= std::size(kCalls) || id >= kCalls[domain].size()) return 1;
  return *name = kCalls[domain][id].c_str(), 0;
}

int cuptiActivityRegisterCallbacks(Lend lend, Take take) {
  const Call call("cupti calls");
  if (cupti.take == take_others && !cupti.kinds.empty()) sim_violate("a client was displaced");
  return cupti.lend = lend, cupti.take = take, 0;
}

int cuptiActivityEnable(uint32_t kind) {
  const Call call("cupti calls");
  if (cupti.settings["refuse"] && kind == kFill) return 39;
  if (!cupti.take) sim_violate("records were enabled with nowhere to put them");
  return cupti.kinds.insert(kind), 0;
}

int cuptiActivityDisable(uint32_t kind) {
  const Call call("cupti calls");
  if (cupti.take == take_others) sim_violate("the other client's records were turned off");
  return cupti.kinds.erase(kind), 0;
}

int cuptiActivityEnableDriverApi(uint32_t id, uint8_t on) { return trace(kDriverDomain, id, on); }
int cuptiActivityEnableRuntimeApi(uint32_t id, uint8_t on) { return trace(kRuntimeDomain, id, on); }

int cuptiActivityFlushAll(uint32_t forced) {
  const Call call("flushes");
  if (cupti.take == take_others && !cupti.kinds.empty()) sim_violate("another's were flushed");
  for (Buffer& buffer : cupti.open) {
    if (buffer.bytes) cupti.full.push_back(std::exchange(buffer, {}));
  }
  return deliver(forced), 0;
}

int cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, uint8_t** record) {
  uint32_t kind = 0;
  if (*record) std::memcpy(&kind, *record, sizeof kind);
  uint8_t* next = *record ? *record + size_of(kind) : buffer;
  return next < buffer + used ? (*record = next, 0) : 12;
}

// From the thread that deliver() waits for.
int cuptiActivityGetNumDroppedRecords(void*, uint32_t, size_t* dropped) {
  return *dropped = std::exchange(cupti.dropped, 0), 0;
}

int cuptiActivityPushExternalCorrelationId(uint32_t kind, uint64_t id) {
  const Call call("pushes");
  if (kind != 5) sim_violate("a kind of id that torch.profiler uses was pushed");
  if (ids[kind].size() > 2) sim_violate("ids pile up");
  return ids[kind].push_back(id), 0;
}

int cuptiActivityPopExternalCorrelationId(uint32_t kind, uint64_t* id) {
  const Call call("pops");
  if (ids[kind].empty()) return sim_violate("an id was popped that was not pushed"), 18;
  return *id = ids[kind].back(), ids[kind].pop_back(), 0;
}

// The tests' controls.

void sim_cupti_set(const char* name, long value) { cupti.settings[name] = value; }
long sim_cupti_get(const char* name) {
  return name == std::string("enabled") ? cupti.kinds.size() + cupti.calls.size()
                                        : cupti.settings[name];
}

void sim_cupti_reset() {
  if (cupti.take && cupti.take != take_others) cuptiActivityFlushAll(1);
  cupti.settings.clear();
  cupti.dropped = 0;
}

// As Kineto does: it asks nobody, and sets its own callbacks and its own clock each time.
void sim_other_client(bool on) {
  const SimLock lock;
  if (on && sim_cupti_get("enabled")) sim_violate("records were still on for the other client");
  cupti.settings["cycles"] = true;
  if (on) cupti.lend = lend_others, cupti.take = take_others;
  cupti.kinds = on ? std::set{kKernel, kDriver, kRuntime, kLink} : std::set<uint32_t>{};
  if (!on) cuptiActivityFlushAll(1);
}
}

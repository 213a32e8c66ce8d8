#include "torch/device/guard_events.h"

#include <ATen/Context.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "core/insert_only_map.h"

namespace flopsx {
namespace {

using Guard = c10::impl::DeviceGuardImplInterface;

c10::DeviceType type_of(DeviceId device) { return static_cast<c10::DeviceType>(device.type); }
const Guard& guard_of(DeviceId device) { return *c10::impl::getDeviceGuardImpl(type_of(device)); }

c10::Stream stream_of(const StreamId& stream) {
  const c10::Device device(type_of(stream.device), stream.device.index);
  return c10::Stream(c10::Stream::UNSAFE, device, stream.id);
}

bool has_context(c10::Device device) try {
  return at::globalContext()
      .getAcceleratorHooksInterface(device.type())
      .hasPrimaryContext(device.index());
} catch (const std::exception&) {
  return true;  // the back end has no contexts
}

// Makes a device current for a while. The guard's event calls switch devices and back, and
// switching back to a device that the thread never used creates a context on it.
// uncheckedSetDevice() creates none, but it is noexcept and in some releases throws after a device
// fault. So it is only used for a device without a context, where it makes no runtime call.
class OnDevice {
 public:
  explicit OnDevice(DeviceId device)
      : guard(guard_of(device)),
        index_(device.index),
        previous_(guard.exchangeDevice({type_of(device), device.index})) {}

  ~OnDevice() {
    if (previous_.index() == index_) return;
    try {
      has_context(previous_) ? guard.setDevice(previous_) : guard.uncheckedSetDevice(previous_);
    } catch (const std::exception&) {
      // The program's own next device call will report the fault.
    }
  }

  const Guard& guard;

 private:
  const c10::DeviceIndex index_;
  const c10::Device previous_;
};

// The calls of a back end's runtime that the guard interface lacks. They are looked up by their
// usual names (cudaStreamIsCapturing, hipStreamIsCapturing, ...) in what torch has loaded.
struct Runtime {
  explicit Runtime(c10::DeviceType type) {
    const std::string name = c10::DeviceTypeName(type, /*lower_case=*/true);
    if (!load(name) && type == c10::kCUDA) load("hip");
    // These come from the driver, since the runtime's versions change their arguments between
    // releases.
    const std::string driver = type == c10::kCUDA ? "cu" : name;
    void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    find(capture_info, driver + "StreamGetCaptureInfo_v2", library);
    find(graph_nodes, driver + "GraphGetNodes", library);
  }

  template <class Function>
  static void find(Function*& function, const std::string& name, void* library) {
    // The global scope first, as the dynamic linker does for torch's own calls.
    void* symbol = dlsym(RTLD_DEFAULT, name.c_str());
    if (!symbol && library) symbol = dlsym(library, name.c_str());
    function = reinterpret_cast<Function*>(symbol);
  }

  bool load(const std::string& prefix) {
    void* library = dlopen(("libc10_" + prefix + ".so").c_str(), RTLD_LAZY | RTLD_NOLOAD);
    find(exchange_capture_mode, prefix + "ThreadExchangeStreamCaptureMode", library);
    find(is_capturing, prefix + "StreamIsCapturing", library);
    find(clear_error, prefix + "GetLastError", library);
    return exchange_capture_mode != nullptr;
  }

  int (*exchange_capture_mode)(int* mode) = nullptr;
  int (*is_capturing)(void* stream, int* status) = nullptr;
  int (*clear_error)() = nullptr;
  int (*capture_info)(void* stream, int* status, void*, void** graph, void*, void*) = nullptr;
  int (*graph_nodes)(void* graph, void* nodes, std::size_t* count) = nullptr;
};

template <class AnyGuard>
bool guard_says_capturing(const AnyGuard& guard, const c10::Stream& stream) {
  if constexpr (requires { guard.isStreamCapturing(stream); }) {
    return guard.isStreamCapturing(stream);
  }
  return false;
}

class GuardEvents final : public EventDevice {
 public:
  StreamId current_stream(DeviceId device) override {
    const Guard& guard = guard_of(device);
    const c10::Stream stream = guard.getStream(
        device.index < 0 ? guard.getDevice() : c10::Device(type_of(device), device.index));
    return {{device.type, stream.device_index()}, stream.id()};
  }

  bool is_capturing(const StreamId& stream) override {
    const Guard& guard = guard_of(stream.device);
    const Runtime& runtime = runtime_of(stream.device);
    if (!has_capture_modes(runtime)) {
      seen_.at({stream.device.pack(), static_cast<std::uint64_t>(stream.id)}, stream);
    }
    if (!runtime.is_capturing) return guard_says_capturing(guard, stream_of(stream));

    // The default stream, whose handle is null, cannot be captured. Most ops thus ask nothing.
    void* handle = guard.getStreamNativeHandle(stream_of(stream));
    if (!handle) return false;
    const OnDevice scope(stream.device);
    int status = 0;
    const int error = runtime.is_capturing(handle, &status);
    if (error == 0) return status != 0;
    if (runtime.clear_error) runtime.clear_error();
    constexpr int kOtherStreamIsCapturing = 906;  // cudaErrorStreamCaptureImplicit
    if (error == kOtherStreamIsCapturing) return true;
    throw std::runtime_error("the device runtime returned error " + std::to_string(error));
  }

  std::size_t captured_nodes(const StreamId& stream) override {
    const Runtime& runtime = runtime_of(stream.device);
    if (!runtime.capture_info || !runtime.graph_nodes) return 0;
    void *handle = guard_of(stream.device).getStreamNativeHandle(stream_of(stream)),
         *graph = nullptr;
    int status = 0;
    std::size_t count = 0;
    constexpr int kActive = 1;
    if (runtime.capture_info(handle, &status, nullptr, &graph, nullptr, nullptr) != 0) return 0;
    return status == kActive && runtime.graph_nodes(graph, nullptr, &count) == 0 ? count : 0;
  }

  std::optional<DeviceId> device_in_use(std::uint8_t type) override {
    const Guard& guard = guard_of({type});
    if (const c10::Device current = guard.getDevice(); has_context(current)) {
      return DeviceId{type, current.index()};
    }
    for (c10::DeviceIndex index = 0; index < guard.deviceCount(); ++index) {
      if (has_context({guard.type(), index})) return DeviceId{type, index};
    }
    return std::nullopt;
  }

  void record(Event& event, const StreamId& stream) override {
    if (!event) event = take_from_pool(stream.device);
    // The default flag would make an event without a timestamp.
    OnDevice(stream.device)
        .guard.record(&event, stream_of(stream), stream.device.index,
                      c10::EventFlag::BACKEND_DEFAULT);
  }

  void return_to_pool(std::span<const Event> events, DeviceId device) noexcept override {
    const std::lock_guard lock(pool_mutex);
    auto& pool = pools_.at({device.pack(), 0});
    pool.insert(pool.end(), events.begin(), events.end());
  }

  // Querying any event, from any thread, breaks a capture that is in the default (global) mode,
  // unless the querying thread has switched its own mode.
  void read_safely(DeviceId device, const std::function<void()>& read) override {
    const OnDevice scope(device);
    const auto exchange_mode = runtime_of(device).exchange_capture_mode;
    if (!has_capture_modes(runtime_of(device))) {
      ++readers;
      const auto done = c10::make_scope_exit([&] { --readers; });
      if (open_captures == 0 && !any_stream_is_capturing()) read();
      return;
    }
    int mode = 2;  // cudaStreamCaptureModeRelaxed
    if (exchange_mode(&mode) != 0) throw std::runtime_error("could not switch the capture mode");
    const std::unique_ptr<int, int (*)(int*)> restore(&mode, exchange_mode);
    read();
  }

  bool is_ready(Event event, DeviceId device) override {
    return guard_of(device).queryEvent(event);
  }

  double seconds_between(Event start, Event end, DeviceId device) override {
    return guard_of(device).elapsedTime(start, end, device.index) / 1e3;
  }

  std::mutex pool_mutex;
  std::atomic<bool> trusts_capture_modes{true};
  std::atomic<int> open_captures{0};
  std::atomic<int> readers{0};

 private:
  bool has_capture_modes(const Runtime& runtime) const {
    return runtime.exchange_capture_mode && trusts_capture_modes.load(std::memory_order_relaxed);
  }

  const Runtime& runtime_of(DeviceId device) {
    return runtimes_.at({device.type, 0}, type_of(device));
  }

  // Only called while a queue grows: after that, the queue reuses its own events.
  Event take_from_pool(DeviceId device) {
    const std::lock_guard lock(pool_mutex);
    auto& pool = pools_.at({device.pack(), 0});
    if (pool.empty()) return nullptr;
    const Event event = pool.back();
    pool.pop_back();
    return event;
  }

  // The best that can be done for a back end without capture modes.
  bool any_stream_is_capturing() {
    bool capturing = false;
    seen_.for_each([&](const MapKey&, const StreamId& stream) {
      capturing = capturing || is_capturing(stream);
    });
    return capturing;
  }

  InsertOnlyMap<Runtime> runtimes_{1};
  InsertOnlyMap<StreamId> seen_{4};
  InsertOnlyMap<std::vector<Event>> pools_{2};
};

GuardEvents* const events = [] {
  const auto unlock = [] { events->pool_mutex.unlock(); };
  pthread_atfork([] { events->pool_mutex.lock(); }, unlock, unlock);
  return new GuardEvents;
}();

}  // namespace

EventDevice& guard_events() { return *events; }

void distrust_capture_modes(bool distrust) { events->trusts_capture_modes = !distrust; }

void hold_reads(bool on) {
  events->open_captures += on ? 1 : -1;
  while (on && events->readers != 0) std::this_thread::yield();
}

std::uint8_t device_type_named(const std::string& name) {
  return static_cast<std::uint8_t>(c10::Device(name).type());
}

}  // namespace flopsx

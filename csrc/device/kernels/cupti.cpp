#include "device/kernels/cupti.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <utility>

#include "device/kernels/activity.h"
#include "device/kernels/record_clock.h"

namespace flopsx {
namespace {

// Beyond kMostBuffers, CUPTI is refused a buffer, and counts the records that it has to drop. A
// release that cannot take that gets further buffers, which are freed when they come back.
constexpr std::size_t kBufferBytes = 1 << 20;
constexpr std::size_t kMostBuffers = 64;

constexpr std::uint32_t kRecordKinds[] = {activity::kKernel, activity::kCopy, activity::kPeerCopy,
                                          activity::kFill, activity::kLink};
constexpr std::uint32_t kMostCallbackIds = 2000;

template <class T>
T field(const std::uint8_t* record, std::size_t offset) {
  T value;
  std::memcpy(&value, record + offset, sizeof value);
  return value;
}

DeviceWork work_in(const std::uint8_t* record, const activity::WorkFields& at,
                   const RecordClock& clock) {
  return {clock.nanoseconds(field<std::uint64_t>(record, at.start)),
          clock.nanoseconds(field<std::uint64_t>(record, at.end)),
          field<std::uint64_t>(record, at.node),
          field<std::uint32_t>(record, at.device),
          field<std::uint32_t>(record, at.correlation),
          field<std::uint32_t>(record, at.stream)};
}

// Takes a name such as cuLaunchKernel or __cudaLaunchKernel_v13000.
bool launches_work(std::string_view call) {
  for (const std::string_view prefix : {"__", "cu", "da"}) {
    if (call.starts_with(prefix)) call.remove_prefix(prefix.size());
  }
  return call.starts_with("Launch") || call.starts_with("GraphLaunch") ||
         call.starts_with("Memcpy") || call.starts_with("Memset");
}

// The newest major CUDA release that the driver supports, or 0. Does not initialize the driver.
int release_of_driver() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* ask = driver ? dlsym(driver, "cuDriverGetVersion") : nullptr;
  int version = 0;
  return ask && reinterpret_cast<int (*)(int*)>(ask)(&version) == 0 ? version / 1000 : 0;
}

}  // namespace

Cupti& Cupti::instance() {
  static Cupti* const cupti = [] {
    // CUDA does not survive a fork, and locks that the parent held are never released in the child.
    pthread_atfork(nullptr, nullptr, [] { instance().forked_ = true; });
    return new Cupti;
  }();
  return *cupti;
}

std::string Cupti::load() {
  // Never load a second copy of the library: the two would conflict over the driver.
  void* library = dlopen("libcupti.so.13", RTLD_LAZY | RTLD_NOLOAD);
  const int release = library ? 13 : 12;
  if (!library) library = dlopen("libcupti.so.12", RTLD_LAZY | RTLD_NOLOAD);
  const char* missing = nullptr;
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    void* symbol = dlsym(RTLD_DEFAULT, name);
    if (!symbol && library) symbol = dlsym(library, name);
    function = reinterpret_cast<Function*>(symbol);
    if (!symbol) missing = name;
  };
  Functions found{};
  find(found.version, "cuptiGetVersion");
  if (missing) return "this build of torch has not loaded CUPTI";
  // Without a driver that it can use, NVIDIA's release 13.2 recurses until the stack overflows.
  const bool is_nvidias =
      library && dlsym(library, "cuptiGetVersion") == reinterpret_cast<void*>(found.version);
  if (is_nvidias && release_of_driver() < release) {
    return "there is no NVIDIA driver for CUDA " + std::to_string(release);
  }
  std::uint32_t version = 0;
  if (found.version(&version) != 0 || !activity::is_known_version(version)) {
    return "the records of CUPTI " + std::to_string(version) + " are not known to this flopsx";
  }
  can_refuse_buffers_ = version >= activity::kFirstToTakeRefusal;
  if (!driver_calls_.empty() && !runtime_calls_.empty()) return {};

  find(found.callback_name, "cuptiGetCallbackName");
  find(found.register_callbacks, "cuptiActivityRegisterCallbacks");
  find(found.enable, "cuptiActivityEnable");
  find(found.disable, "cuptiActivityDisable");
  find(found.enable_driver_call, "cuptiActivityEnableDriverApi");
  find(found.enable_runtime_call, "cuptiActivityEnableRuntimeApi");
  find(found.flush, "cuptiActivityFlushAll");
  find(found.next_record, "cuptiActivityGetNextRecord");
  find(found.dropped, "cuptiActivityGetNumDroppedRecords");
  find(found.timestamp, "cuptiGetTimestamp");
  find(found.push, "cuptiActivityPushExternalCorrelationId");
  find(found.pop, "cuptiActivityPopExternalCorrelationId");
  if (missing) return std::string("this CUPTI has no ") + missing;
  call_ = found;
  // Launch calls are found by name, so that entry points newer than this code are included.
  const auto launch_calls = [&](std::uint32_t domain) {
    std::vector<std::uint32_t> ids;
    for (std::uint32_t id = 1; id < kMostCallbackIds; ++id) {
      const char* name = nullptr;
      if (call_.callback_name(domain, id, &name) == 0 && name && launches_work(name))
        ids.push_back(id);
    }
    return ids;
  };
  // ATen launches through the runtime, and Triton and cuBLAS also through the driver.
  driver_calls_ = launch_calls(activity::kDriverDomain);
  runtime_calls_ = launch_calls(activity::kRuntimeDomain);
  const bool has_both = !driver_calls_.empty() && !runtime_calls_.empty();
  return has_both ? "" : "CUPTI names no call that launches work";
}

int Cupti::trace_calls(bool on) {
  if (std::exchange(traces_calls_, on) == on) return 0;
  int error = 0;
  for (const std::uint32_t id : driver_calls_)
    error = std::max(error, call_.enable_driver_call(id, on));
  for (const std::uint32_t id : runtime_calls_)
    error = std::max(error, call_.enable_runtime_call(id, on));
  return error;
}

std::string Cupti::start(RecordReader& reader) {
  if (forked_) return "CUPTI does not survive a fork";
  const std::lock_guard lock(control_);
  if (reader_ != &reader) {
    if (std::string problem = load(); !problem.empty()) return problem;
    if (lent_buffers() != 0) call_.flush(activity::kForcedFlush);  // left from an earlier profile
    between_buffers([&] { reader_ = &reader; });
  }
  if (enabled_) return {};
  // The callbacks are registered every time, since torch.profiler replaces them with its own.
  int error = call_.register_callbacks(lend, take);
  for (const std::uint32_t kind : kRecordKinds) error = error ? error : call_.enable(kind);
  error = error ? error : trace_calls(true);
  enabled_ = true;
  if (error == 0) return {};
  disable(/*keeps_calls=*/false);
  return "CUPTI refused with error " + std::to_string(error) +
         ", as it does without a GPU or under another tool";
}

void Cupti::disable(bool keeps_calls) {
  if (!keeps_calls) trace_calls(false);
  if (!std::exchange(enabled_, false)) return;
  for (const std::uint32_t kind : kRecordKinds) call_.disable(kind);
}

void Cupti::stop(const RecordReader& reader, bool keeps_calls) {
  if (forked_) return;
  const std::lock_guard lock(control_);
  if (reader_ == &reader) disable(keeps_calls);
}

void Cupti::flush(const RecordReader& reader, bool forced) {
  if (forked_) return;
  const std::lock_guard lock(control_);
  if (reader_ != &reader || lent_buffers() == 0) return;
  call_.flush(forced ? activity::kForcedFlush : 0);
}

void Cupti::forget(const RecordReader& reader) {
  between_buffers([&] {
    if (reader_ == &reader) reader_ = nullptr;
  });
}

std::size_t Cupti::lent_buffers() {
  if (forked_) return 0;
  const std::lock_guard lock(lending_);
  return lent_.size();
}

void Cupti::recall_buffers() {
  if (lent_buffers() == 0) return;
  const std::lock_guard lock(control_);
  call_.flush(activity::kForcedFlush);
}

std::uint64_t Cupti::timestamp() const {
  std::uint64_t now = 0;
  if (!forked_) call_.timestamp(&now);
  return RecordClock().nanoseconds(now);
}

void Cupti::push(std::uint64_t tag) const {
  if (!forked_.load(std::memory_order_relaxed)) call_.push(activity::kOurIds, tag);
}

void Cupti::pop() const {
  std::uint64_t tag = 0;
  if (!forked_.load(std::memory_order_relaxed)) call_.pop(activity::kOurIds, &tag);
}

// CUPTI calls this on a thread that is launching work, so it must not wait for the reading lock.
void Cupti::lend(std::uint8_t** buffer, std::size_t* size, std::size_t* most_records) {
  Cupti& self = instance();
  const std::lock_guard lock(self.lending_);
  *buffer = nullptr;
  *size = *most_records = 0;
  if (self.spare_.empty()) {
    if (self.lent_.size() >= kMostBuffers && self.can_refuse_buffers_) return;
    void* pages =
        mmap(nullptr, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return;
    self.spare_.push_back(static_cast<std::uint8_t*>(pages));
  }
  self.lent_.push_back(*buffer = self.spare_.back());
  self.spare_.pop_back();
  *size = kBufferBytes;
}

void Cupti::take(void* context, std::uint32_t stream, std::uint8_t* buffer, std::size_t,
                 std::size_t used) {
  Cupti& self = instance();
  {
    const std::lock_guard lock(self.lending_);
    if (std::ranges::find(self.lent_, buffer) == self.lent_.end()) return;  // not our buffer
  }
  self.between_buffers([&] {
    std::size_t dropped = 0;
    self.call_.dropped(context, stream, &dropped);
    try {
      if (RecordReader* reader = self.reader_) {
        reader->on_buffer_read(dropped + self.read(buffer, used));
      }
    } catch (const std::bad_alloc&) {
      // Nothing may be thrown into CUPTI. The work in this buffer is then never matched.
    }
  });
  std::memset(buffer, 0, std::min(used, kBufferBytes));
  const std::lock_guard lock(self.lending_);
  std::erase(self.lent_, buffer);
  if (self.lent_.size() + self.spare_.size() < kMostBuffers) return self.spare_.push_back(buffer);
  munmap(buffer, kBufferBytes);
}

// Passes a buffer's records to the reader. Returns 1 if the buffer ends in a malformed record.
std::uint64_t Cupti::read(std::uint8_t* buffer, std::size_t used) {
  using std::uint32_t, std::uint64_t;
  RecordReader& reader = *reader_;
  const RecordClock clock;
  int status = 0;
  for (std::uint8_t* record = nullptr; (status = call_.next_record(buffer, used, &record)) == 0;) {
    switch (field<uint32_t>(record, 0)) {
      case activity::kLink:
        if (field<uint32_t>(record, activity::kLinkKind) != activity::kOurIds) break;
        reader.on_link(field<uint32_t>(record, activity::kLinkCorrelation),
                       field<uint64_t>(record, activity::kLinkId));
        break;
      case activity::kDriverCall:
      case activity::kRuntimeCall:
        reader.on_launch(field<uint32_t>(record, activity::kCallCorrelation),
                         clock.nanoseconds(field<uint64_t>(record, activity::kCallEnd)));
        break;
      case activity::kKernel:
        reader.on_work(work_in(record, activity::kKernelFields, clock),
                       field<const char*>(record, activity::kKernelName));
        break;
      case activity::kCopy:
        reader.on_work(work_in(record, activity::kCopyFields, clock), "memcpy");
        break;
      case activity::kPeerCopy:
        reader.on_work(work_in(record, activity::kPeerCopyFields, clock), "memcpy");
        break;
      case activity::kFill:
        reader.on_work(work_in(record, activity::kCopyFields, clock), "memset");
        break;
    }
  }
  return status != activity::kNoMoreRecords;
}

}  // namespace flopsx

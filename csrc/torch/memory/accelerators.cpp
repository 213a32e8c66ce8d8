#include "torch/memory/accelerators.h"

#include <ATen/Parallel.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include "core/vtable_override.h"
#include "torch/memory/following.h"

namespace flopsx::memory {
namespace {

namespace profiler = torch::profiler::impl;
using Reporter = c10::MemoryReportingInfoBase;

void on_usage(void* block, Bytes size, std::size_t allocated, std::size_t reserved,
              c10::Device device) {
  if (device.is_cpu() || !Follower::is_following()) return;
  const Reported reported{static_cast<Bytes>(allocated), static_cast<Bytes>(reserved)};
  if (size > 0) note_allocation(device, block, size, &reported);
  if (size < 0) note_free(device, block, -size, &reported);
}

void on_refusal(Bytes size, std::size_t allocated, std::size_t reserved, c10::Device device) {
  if (device.is_cpu() || !Follower::is_following()) return;
  const Reported reported{static_cast<Bytes>(allocated), static_cast<Bytes>(reserved)};
  note_refusal(device, size, &reported);
}

// torch casts whatever is in the profiler slot to this base, and treats a disabled state as absent.
struct Listener final : profiler::ProfilerStateBase {
  static inline std::atomic<int> count{0};

  Listener() : ProfilerStateBase(profiler::ProfilerConfig(profiler::ProfilerState::Disabled)) {
    ++count;
  }
  ~Listener() override { --count; }

  profiler::ActiveProfilerType profilerType() override {
    return profiler::ActiveProfilerType::NONE;
  }
  void reportMemoryUsage(void* block, Bytes size, std::size_t allocated, std::size_t reserved,
                         c10::Device device) override {
    on_usage(block, size, allocated, reserved, device);
  }
  void reportOutOfMemory(Bytes size, std::size_t allocated, std::size_t reserved,
                         c10::Device device) override {
    on_refusal(size, allocated, reserved, device);
  }
};

// A list of overrides, one for each class of torch profiler state seen so far. It is never freed.
struct OverrideNode {
  VtableOverride<Reporter> vtable_override;
  OverrideNode* next;
};
std::atomic<OverrideNode*> overrides{nullptr};

VtableOverride<Reporter>* override_of(const Reporter& reporter) {
  OverrideNode* node = overrides;
  while (node && !node->vtable_override.serves(reporter)) node = node->next;
  return node ? &node->vtable_override : nullptr;
}

void share_usage(Reporter* self, void* block, Bytes size, std::size_t allocated,
                 std::size_t reserved, c10::Device device) {
  on_usage(block, size, allocated, reserved, device);
  const auto report = override_of(*self)->original(&Reporter::reportMemoryUsage, share_usage);
  report(self, block, size, allocated, reserved, device);
}

void share_refusal(Reporter* self, Bytes size, std::size_t allocated, std::size_t reserved,
                   c10::Device device) {
  on_refusal(size, allocated, reserved, device);
  const auto report = override_of(*self)->original(&Reporter::reportOutOfMemory, share_refusal);
  report(self, size, allocated, reserved, device);
}

// Copies a torch profiler's memory reports to flopsx. The override stays for the life of that
// profiler, and only forwards once flopsx has stopped.
void listen_beside(Reporter& reporter) {
  VtableOverride<Reporter>* vtable_override = override_of(reporter);
  if (!vtable_override) {
    auto* node = new OverrideNode{{}, overrides};
    while (!overrides.compare_exchange_weak(node->next, node)) continue;
    vtable_override = &node->vtable_override;
  }
  // There is no trial call, since it would show up in the user's torch.profiler trace.
  vtable_override->install(reporter, {{&Reporter::reportMemoryUsage, share_usage},
                                      {&Reporter::reportOutOfMemory, share_refusal}});
}

Reporter* in_slot() {
  return static_cast<Reporter*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE));
}

bool is_ours(const Reporter* reporter) { return dynamic_cast<const Listener*>(reporter); }

bool torch_has_accelerator() {
  using c10::DeviceType;
  return std::ranges::any_of(std::array{DeviceType::CUDA, DeviceType::HIP, DeviceType::XPU,
                                        DeviceType::MPS, DeviceType::PrivateUse1},
                             c10::impl::hasDeviceGuardImpl);
}

}  // namespace

void listen_on_this_thread() {
  if (!Follower::is_following()) return leave_slot();
  if (!torch_has_accelerator() || at::in_parallel_region()) return;
  if (Reporter* reporter = in_slot()) {
    if (!is_ours(reporter)) listen_beside(*reporter);
  } else {
    c10::ThreadLocalDebugInfo::_push(c10::DebugInfoKind::PROFILER_STATE,
                                     std::make_shared<Listener>());
  }
}

void leave_slot() {
  if (!is_in_any_slot() || !is_ours(in_slot())) return;
  try {
    c10::ThreadLocalDebugInfo::_pop(c10::DebugInfoKind::PROFILER_STATE);
  } catch (const c10::Error&) {
    // Other debug info has been pushed on top of the listener, so it stays for now.
  }
}

bool is_in_any_slot() { return Listener::count > 0; }

}  // namespace flopsx::memory

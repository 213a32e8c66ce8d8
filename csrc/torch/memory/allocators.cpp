#include "torch/memory/allocators.h"

#include <c10/core/Allocator.h>

#include <limits>

#include "core/vtable_override.h"
#include "torch/memory/following.h"

namespace flopsx::memory {
namespace {

using c10::Allocator;

struct TrackedAllocator {
  explicit TrackedAllocator(c10::DeviceType type)
      : allocator(*c10::GetAllocator(type)), deleter(allocator.raw_deleter()) {}

  // The override's self-check. The allocation is empty, so that it is not added to any ledger.
  bool sees_trial_allocation() {
    allocator.allocate(0);
    return has_seen_empty_allocation;
  }

  Allocator& allocator;
  const c10::DeleterFnPtr deleter;
  VtableOverride<Allocator> vtable_override;
  std::atomic<bool> has_seen_empty_allocation{false};
};

// Never destroyed: blocks are freed through these for as long as the process lives.
TrackedAllocator* cpu = nullptr;
TrackedAllocator* meta = nullptr;

Bytes as_bytes(std::size_t size) {
  return static_cast<Bytes>(std::min<std::size_t>(size, std::numeric_limits<Bytes>::max()));
}

void free_on_cpu(void* block) {
  if (block) note_free(c10::kCPU, block, 0, nullptr);
  cpu->deleter(block);
}

c10::DeleterFnPtr deleter_on_cpu(Allocator*) { return free_on_cpu; }

bool report_free_of(c10::DataPtr& data) {
  return data.get_deleter() == free_on_cpu ||
         (data.get() == data.get_context() && cpu->deleter &&
          data.compare_exchange_deleter(cpu->deleter, free_on_cpu));
}

c10::DataPtr allocate_on_cpu(Allocator* self, std::size_t size) {
  try {
    c10::DataPtr data =
        cpu->vtable_override.original(&Allocator::allocate, allocate_on_cpu)(self, size);
    if (data.get() && report_free_of(data)) {
      note_allocation(c10::kCPU, data.get(), as_bytes(size), nullptr);
    } else if (size == 0) {
      cpu->has_seen_empty_allocation.store(true, std::memory_order_relaxed);
    }
    return data;
  } catch (const std::exception&) {
    note_refusal(c10::kCPU, as_bytes(size), nullptr);
    throw;
  }
}

void free_on_meta(void* number) { note_free(c10::kMeta, number, 0, nullptr); }

// A meta block's data pointer stays null, so a serial number identifies it instead of an address.
c10::DataPtr numbered_block() {
  static std::atomic<Address> count{0};
  return {nullptr, reinterpret_cast<void*>(++count), free_on_meta, c10::kMeta};
}

c10::DataPtr allocate_on_meta(Allocator* self, std::size_t size) {
  // A larger tensor can only be meant for shape inference, and would overflow the sums.
  constexpr std::size_t kLargest = std::size_t{1} << 52;
  if (size == 0 || size > kLargest || !is_program_meta_work()) {
    if (size == 0) meta->has_seen_empty_allocation.store(true, std::memory_order_relaxed);
    return meta->vtable_override.original(&Allocator::allocate, allocate_on_meta)(self, size);
  }
  c10::DataPtr data = numbered_block();
  note_allocation(c10::kMeta, data.get_context(), as_bytes(size), nullptr);
  return data;
}

}  // namespace

void follow_allocators(bool on) {
  if (!on) {
    for (TrackedAllocator* each : {cpu, meta}) {
      if (each) each->vtable_override.uninstall(each->allocator);
    }
    return;
  }
  if (!cpu) {
    cpu = new TrackedAllocator(c10::kCPU);
    meta = new TrackedAllocator(c10::kMeta);
  }
  if (cpu->deleter) {
    cpu->vtable_override.install(
        cpu->allocator,
        {{&Allocator::allocate, allocate_on_cpu}, {&Allocator::raw_deleter, deleter_on_cpu}},
        [](Allocator& allocator) {
          return cpu->sees_trial_allocation() && allocator.raw_deleter() == free_on_cpu;
        });
  }
  meta->vtable_override.install(meta->allocator, {{&Allocator::allocate, allocate_on_meta}},
                                [](Allocator&) { return meta->sees_trial_allocation(); });
}

void resize_on_meta(c10::StorageImpl& storage, std::size_t size) {
  TORCH_CHECK(storage.device_type() == c10::kMeta, "the tensor is not on the meta device");
  storage.set_data_ptr_noswap({nullptr, c10::kMeta});
  storage.set_data_ptr_noswap(c10::GetAllocator(c10::kMeta)->allocate(size));
  storage.set_nbytes(size);
}

std::pair<const void*, bool> block_of(c10::StorageImpl& storage) {
  // The checked accessor would materialize a copy-on-write storage.
  c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  if (data.device().is_cpu()) return {data.get(), data.get() && report_free_of(data)};
  if (!data.device().is_meta()) return {data.get(), true};
  if (!data.get_context()) data = numbered_block();
  return {data.get_context(), data.get_deleter() == free_on_meta};
}

}  // namespace flopsx::memory

#include "torch/memory/holdings.h"

#include <ATen/SparseTensorImpl.h>

#include "recording/scope_stack.h"
#include "torch/memory/allocators.h"
#include "torch/memory/following.h"

namespace flopsx::memory {
namespace {

// A weak reference keeps no data. The deleter of such a block cannot be wrapped instead, since
// torch recognizes shared memory by its deleter.
std::function<bool()> life_of(const c10::Storage& storage) {
  return [weak = storage.getWeakStorageImpl(),
          data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()] {
    // Locking the reference could free the storage here, under the ledger's lock.
    return !weak.expired() &&
           weak._unsafe_get_target()->_mutable_data_ptr_no_checks().get() == data;
  };
}

std::optional<Extent> extent_of(c10::TensorImpl& tensor) {
  // Fake tensors and wrapper subclasses have a storage without data.
  if (tensor.is_python_dispatch() || tensor.has_symbolic_sizes_strides()) return std::nullopt;
  c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  if (!storage || tensor.is_nested() || storage->sym_nbytes().is_heap_allocated()) {
    return std::nullopt;
  }
  const auto block_size = static_cast<Bytes>(storage->nbytes());
  if (block_size == 0 || tensor.numel() == 0) return std::nullopt;
  const auto [block, is_free_reported] = block_of(*storage);
  if (!block) return std::nullopt;
  const auto item = static_cast<Bytes>(tensor.dtype().itemsize());
  return Extent{id_of(storage->device()),
                reinterpret_cast<Address>(block),
                block_size,
                tensor.storage_offset() * item,
                tensor.numel() * item,
                is_free_reported ? nullptr : life_of(tensor.unsafe_storage())};
}

void hold_gradient(Ledger& ledger, const c10::TensorImpl& parameter, Holder holder) {
  if (!parameter.autograd_meta()) return;
  const at::Tensor& gradient = parameter.grad();
  if (gradient.defined()) hold(ledger, *gradient.unsafeGetTensorImpl(), holder, kGradients);
}

}  // namespace

Holder hold(Ledger& ledger, c10::TensorImpl& tensor, Holder holder, Use use) {
  if (tensor.is_sparse() && !tensor.is_python_dispatch()) {
    const auto& sparse = static_cast<const at::SparseTensorImpl&>(tensor);
    hold(ledger, *sparse.indices().unsafeGetTensorImpl(), holder, use);
    return hold(ledger, *sparse.values().unsafeGetTensorImpl(), holder, use);
  }
  const auto extent = extent_of(tensor);
  return extent ? ledger.hold(*extent, holder, use) : holder;
}

Holder hold_parameter(Ledger& ledger, c10::TensorImpl& parameter, Holder holder) {
  holder = hold(ledger, parameter, holder, kParameters);
  hold_gradient(ledger, parameter, holder);
  return holder;
}

void note_use(Follower& follower, c10::TensorImpl& tensor, bool is_new) {
  // An accelerator's allocator reports a total, which has every tensor.
  if (tensor.is_python_dispatch() || !(tensor.is_cpu() || tensor.is_meta())) return;
  const auto origin = is_new ? origin_here(c10::kCPU, kNoTask) : std::nullopt;
  follower.locked([&](Ledger& ledger) {
    if (const auto extent = extent_of(tensor))
      ledger.note_use(*extent, origin ? &*origin : nullptr);
  });
}

void note_gradient_of(c10::TensorImpl* leaf) {
  if (!leaf) return;
  Follower::tell([&](Ledger& ledger) {
    const auto extent = extent_of(*leaf);
    if (const auto holder = extent ? ledger.holder_of(*extent) : std::nullopt) {
      hold_gradient(ledger, *leaf, *holder);
    }
  });
}

}  // namespace flopsx::memory

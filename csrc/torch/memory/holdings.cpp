#include "torch/memory/holdings.h"

#include <ATen/SparseTensorImpl.h>

#include "torch/memory/allocators.h"
#include "torch/memory/following.h"

namespace flopsx::memory {
namespace {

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
                is_free_reported};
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

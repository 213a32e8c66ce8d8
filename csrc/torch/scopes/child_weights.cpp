#include "torch/scopes/child_weights.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "torch/taps/operands/describe.h"

namespace flopsx {
namespace {

// The tensor that an operand comes from, looking through a view and then through autocast's cast.
const at::TensorBase& source_of(const at::Tensor& operand) {
  const at::TensorBase& base = operand.is_view() ? operand._base() : operand;
  const auto* meta = torch::autograd::impl::get_autograd_meta(base);
  if (!meta || !meta->grad_fn_ || meta->grad_fn_->num_outputs() != 1) return base;
  const auto* cast = meta->grad_fn_.get();
  const auto* leaf =
      dynamic_cast<torch::autograd::AccumulateGrad*>(cast->next_edge(0).function.get());
  return leaf && cast->name() == "ToCopyBackward0" ? leaf->variable : base;
}

}  // namespace

SiteNumber child_with_weight(const Recording& recording, ScopeId scope, Tensors operands) {
  const SiteNumber user = recording.scopes.innermost_module(scope);
  for (const at::Tensor* operand : operands) {
    if (is_unusual(*operand->unsafeGetTensorImpl())) continue;
    const c10::TensorImpl& source = *source_of(*operand).unsafeGetTensorImpl();
    if (is_unusual(source)) continue;
    const auto address = reinterpret_cast<std::uintptr_t>(&source);
    if (const SiteNumber owner =
            recording.weights.owner_below(user, address, source.numel_default())) {
      return owner;
    }
  }
  return kNoSite;
}

bool makes_node(Tensors operands) {
  return c10::GradMode::is_enabled() && std::ranges::any_of(operands, [](const at::Tensor* each) {
           return each->requires_grad();
         });
}

}  // namespace flopsx

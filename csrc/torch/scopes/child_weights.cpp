#include "torch/scopes/child_weights.h"

#include <c10/core/AutogradState.h>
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

using Shape = WeightOwners::Shape;

// Autograd turns forward-mode derivatives off for a Function's forward method. In backward, only a
// Function's node has a frame that looks for weights.
bool is_in_function(const Frame& frame) {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return frame.place.phase == Phase::backward ||
         (!state.get_fw_grad_mode() && !state.get_inference_mode());
}

std::optional<Shape> matrix_shape(const at::TensorBase& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (is_unusual(impl) || impl.sizes_default().size() < 2) return std::nullopt;
  const c10::IntArrayRef sizes = impl.sizes_default();
  return Shape{sizes[sizes.size() - 2], sizes.back()};
}

// A Function may work on the whole weight, or on one slice at a time.
void add_shapes(WeightOwners& weights, SiteNumber user, const at::Tensor& operand,
                SiteNumber owner) {
  const at::TensorBase& whole = source_of(operand);
  if (const auto shape = matrix_shape(whole)) weights.add_shape(user, *shape, owner);
  if (const auto shape = matrix_shape(operand); shape && operand.numel() < whole.numel()) {
    weights.add_shape(user, *shape, owner);
  }
}

SiteNumber owner_by_shape(const WeightOwners& weights, SiteNumber user, Tensors operands,
                          std::size_t left) {
  if (left + 1 >= operands.size()) return kNoSite;
  const auto a = matrix_shape(*operands[left]), b = matrix_shape(*operands[left + 1]);
  if (!a || !b) return kNoSite;
  if (const SiteNumber owner = weights.owner_by_shape(user, {a->rows, b->columns})) return owner;
  for (const at::Tensor* operand : operands) {
    const auto shape = matrix_shape(source_of(*operand));
    if (const SiteNumber owner = shape ? weights.owner_by_shape(user, *shape) : kNoSite) {
      return owner;
    }
  }
  return kNoSite;
}

// The module whose weight gets what is passed to `node`, perhaps through a transpose and a cast.
SiteNumber owner_of_gradient(const WeightOwners& weights, const torch::autograd::Node* node) {
  for (int hops = 0; node && node->num_outputs() == 1 && hops < 2; ++hops) {
    node = node->next_edge(0).function.get();
  }
  const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  if (!leaf || is_unusual(*leaf->variable.unsafeGetTensorImpl())) return kNoSite;
  const c10::TensorImpl& weight = *leaf->variable.unsafeGetTensorImpl();
  const auto address = reinterpret_cast<std::uintptr_t>(&weight);
  return weights.owner_below(kNoSite, address, weight.numel_default()).value_or(kNoSite);
}

}  // namespace

SiteNumber child_with_weight(Recording& recording, const Frame& frame, Tensors operands,
                             WeightUse use) {
  if (use.only_copies && !is_in_function(frame)) return kNoSite;
  const SiteNumber user = recording.scopes.innermost_module(frame.place.scope);
  const bool in_function = user != kNoSite && is_in_function(frame);
  bool has_own_weight = false;
  for (const at::Tensor* operand : operands) {
    if (is_unusual(*operand->unsafeGetTensorImpl())) continue;
    const c10::TensorImpl& source = *source_of(*operand).unsafeGetTensorImpl();
    if (is_unusual(source)) continue;
    const auto address = reinterpret_cast<std::uintptr_t>(&source);
    const auto owner = recording.weights.owner_below(user, address, source.numel_default());
    if (!owner) continue;
    if (in_function) add_shapes(recording.weights, user, *operand, *owner);
    if (*owner != kNoSite) return use.only_copies ? kNoSite : *owner;
    has_own_weight = true;
  }
  if (!in_function || !use.left || has_own_weight) return kNoSite;
  return owner_by_shape(recording.weights, user, operands, *use.left);
}

[[gnu::noinline]] bool may_use_child_weights(const Recording& recording, const Node& node,
                                             ScopeId scope) {
  if (is_derivative_of_an_op(node)) return false;
  const SiteNumber user = recording.scopes.innermost_module(scope);
  return user != kNoSite && recording.weights.has_any_below(user);
}

[[gnu::noinline]] std::optional<ScopeId> scope_of_unobserved_node(Recording& recording,
                                                                  const Node& node) {
  if (!is_derivative_of_an_op(node)) return std::nullopt;
  for (const torch::autograd::Edge& edge : node.next_edges()) {
    if (const SiteNumber owner = owner_of_gradient(recording.weights, edge.function.get())) {
      return recording.scopes.child(kOutside, {Site::Kind::module, owner});
    }
  }
  return std::nullopt;
}

bool makes_node(Tensors operands) {
  return c10::GradMode::is_enabled() && std::ranges::any_of(operands, [](const at::Tensor* each) {
           return each->requires_grad();
         });
}

}  // namespace flopsx

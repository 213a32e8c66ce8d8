#include "torch/taps/meta_attention.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <limits>

#include "torch/scopes/scopes.h"

namespace flopsx {
namespace {

namespace autograd = torch::autograd;
using at::SDPBackend;
using NodePointer = decltype(autograd::Edge::function);

// The query, the key, the value and the additive mask, which may be undefined.
using Inputs = std::array<at::Tensor, 4>;

std::array<std::int64_t, 4> score_sizes(const Attention& call) {
  return {call.query.size(0), call.query.size(1), call.query.size(2), call.key.size(2)};
}

// The conditions of all fused kernels. An invalid call fails them, and so gets torch's own error.
bool can_be_fused(const Attention& call) {
  const at::Tensor &query = call.query, &key = call.key, &value = call.value;
  for (const at::Tensor* tensor : {&query, &key, &value}) {
    if (!is_plain_meta(*tensor) || tensor->dim() != 4 || tensor->numel() == 0 ||
        tensor->stride(3) != 1 || tensor->dtype() != query.dtype() ||
        tensor->size(0) != query.size(0)) {
      return false;
    }
  }
  if (call.has_mask()) {
    if (call.causal || !is_plain_meta(*call.mask)) return false;
    const at::ScalarType dtype = call.mask->scalar_type();
    if (dtype != at::kBool && dtype != at::kFloat && dtype != query.scalar_type()) return false;
    if (!at::is_expandable_to(call.mask->sizes(), score_sizes(call))) return false;
  }
  const std::int64_t heads = query.size(1), key_heads = key.size(1);
  return (call.grouped ? heads % key_heads == 0 : heads == key_heads) &&
         key_heads == value.size(1) && key.size(2) == value.size(2) &&
         query.size(3) == key.size(3) && call.dropout >= 0 && call.dropout <= 1;
}

SDPBackend backend_of_a_gpu(const Attention& call) {
  const at::Tensor &query = call.query, &key = call.key;
  at::Context& context = at::globalContext();
  const bool math_first =
      context.userEnabledMathSDP() && context.sDPPriorityOrder()[0] == SDPBackend::math;
  if (math_first || !can_be_fused(call)) return SDPBackend::math;
  const bool half = query.scalar_type() == at::kHalf || query.scalar_type() == at::kBFloat16;
  if (!half && query.scalar_type() != at::kFloat) return SDPBackend::math;

  // Flash attention would anchor a causal mask at the other corner.
  if (context.userEnabledFlashSDP() && half && !call.has_mask() && query.size(3) <= 256 &&
      query.size(3) == call.value.size(3) && (!call.causal || query.size(2) == key.size(2))) {
    return SDPBackend::flash_attention;
  }
  if (context.userEnabledMemEfficientSDP() && query.size(1) == key.size(1)) {
    return SDPBackend::efficient_attention;
  }
  const bool trains_mask =
      call.has_mask() && call.mask->requires_grad() && c10::GradMode::is_enabled();
  return context.userEnabledCuDNNSDP() && !trains_mask ? SDPBackend::cudnn_attention
                                                       : SDPBackend::math;
}

at::Tensor additive_mask(const Attention& call) {
  if (!call.has_mask()) return {};
  if (call.mask->scalar_type() != at::kBool) return call.mask->expand(score_sizes(call));
  const at::Tensor never =
      at::scalar_tensor(-std::numeric_limits<double>::infinity(), call.query.options());
  return at::where(*call.mask, 0.0, never).expand(score_sizes(call));
}

// A tensor with the same storage that is no view: it has no history, and a version of its own.
at::Tensor sharing_storage(const at::Tensor& tensor, c10::IntArrayRef strides) {
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::Meta), tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), strides,
                                                      tensor.storage_offset());
  return result;
}

at::Tensor made_contiguous(const at::Tensor& tensor) {
  return sharing_storage(tensor, c10::contiguous_strides(tensor.sizes()));
}

// Takes an input's place in the graph, so that the program may still update the input in place.
at::Tensor stand_in(const at::Tensor& tensor) {
  if (!tensor.defined() || !c10::GradMode::is_enabled()) return tensor;
  at::Tensor result = sharing_storage(tensor, tensor.strides());
  if (tensor.requires_grad()) {
    autograd::impl::set_gradient_edge(result, autograd::impl::gradient_edge(tensor));
  }
  return result;
}

at::Tensor run_kernel(SDPBackend backend, const Inputs& inputs, const Attention& call) {
  const auto& [query, key, value, mask] = inputs;
  if (backend == SDPBackend::flash_attention) {
    return std::get<0>(at::_scaled_dot_product_flash_attention(query, key, value, call.dropout,
                                                               call.causal, false, call.scale));
  }
  const auto bias = mask.defined() ? std::optional(mask) : std::nullopt;
  const bool for_backward = autograd::compute_requires_grad(query, key, value, bias);
  if (backend == SDPBackend::cudnn_attention) {
    return std::get<0>(at::_scaled_dot_product_cudnn_attention(
        query, key, value, bias, for_backward, call.dropout, call.causal, false, call.scale));
  }
  return std::get<0>(at::_scaled_dot_product_efficient_attention(
      query, key, value, bias, for_backward, call.dropout, call.causal, call.scale));
}

// Runs the fused kernel's node, unless the gradients have to be differentiated or batched in turn.
class AttentionBackward final : public autograd::Node {
 public:
  AttentionBackward(NodePointer fused, const Inputs& inputs, const Attention& call)
      : Node(autograd::edge_list(fused->next_edges())),
        fused_(std::move(fused)),
        dropout_(call.dropout),
        scale_(call.scale),
        causal_(call.causal),
        grouped_(call.grouped) {
    for (const at::Tensor& input : inputs) {
      if (!input.defined()) continue;
      inputs_.push_back({input.sizes().vec(), input.options(), input.is_contiguous()});
    }
  }

  std::string name() const override { return fused_->name(); }
  void release_variables() override { fused_->release_variables(); }

 private:
  autograd::variable_list apply(autograd::variable_list&& gradients) override {
    if (gradients[0].defined() && (c10::GradMode::is_enabled() || !is_plain_meta(gradients[0]))) {
      return unfused_gradients(gradients[0]);
    }
    gradients.resize(fused_->num_inputs());
    autograd::variable_list results = (*fused_)(std::move(gradients));
    for (std::size_t index = 0; index < std::min(results.size(), inputs_.size()); ++index) {
      at::Tensor& result = results[index];
      // The program may view() the gradient of a contiguous input.
      if (inputs_[index].is_contiguous && is_plain_meta(result) && !result.is_contiguous() &&
          result.is_non_overlapping_and_dense()) {
        result = made_contiguous(result);
      }
    }
    return results;
  }

  // Meta tensors have no values, so new ones with the inputs' edges are as good as the inputs.
  autograd::variable_list unfused_gradients(const at::Tensor& gradient) {
    Inputs inputs;
    autograd::variable_list wanted;
    const auto is_wanted = [&](std::size_t index) {
      return index < num_outputs() && task_should_compute_output(index);
    };
    at::Tensor output;
    {
      const c10::AutoGradMode with_graph(true);
      const auto uncounted = c10::make_scope_exit([token = mute()] { unmute(token); });
      for (std::size_t index = 0; index < inputs_.size(); ++index) {
        at::Tensor& input = inputs[index] = at::empty(inputs_[index].sizes, inputs_[index].options);
        if (index < num_outputs() && next_edge(index).is_valid()) {
          autograd::impl::set_gradient_edge(input, next_edge(index));
          input = input.alias();  // two inputs may have one edge
        }
        if (is_wanted(index)) wanted.push_back(input);
      }
      const auto mask = inputs[3].defined() ? std::optional(inputs[3]) : std::nullopt;
      output = Attention{inputs[0], inputs[1], inputs[2], mask, dropout_, causal_, scale_, grouped_}
                   .as_torch_does();
    }
    autograd::variable_list results(num_outputs());
    if (wanted.empty()) return results;
    const auto found = autograd::grad({output}, wanted, {gradient}, /*retain_graph=*/true,
                                      /*create_graph=*/c10::GradMode::is_enabled());
    auto next = found.begin();
    for (std::size_t index = 0; index < inputs_.size(); ++index) {
      if (is_wanted(index)) results[index] = *next++;
    }
    return results;
  }

  struct Input {
    std::vector<std::int64_t> sizes;
    at::TensorOptions options;
    bool is_contiguous;
  };

  const NodePointer fused_;
  std::vector<Input> inputs_;
  const double dropout_;
  const std::optional<double> scale_;
  const bool causal_, grouped_;
};

// torch holds its nodes by shared_ptr or by intrusive_ptr, depending on the release.
template <class Derived, class... Arguments>
NodePointer make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Derived>) {
    return c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...);
  } else {
    return std::make_shared<Derived>(std::forward<Arguments>(arguments)...);
  }
}

// The layout that a fused kernel gave an output, which the program got as a contiguous tensor.
struct KernelLayout {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  c10::DimVector sizes, strides;

  // Whether a permutation of the contiguous output would be contiguous in the kernel's layout.
  bool is_contiguous(const at::Tensor& permuted) const {
    const c10::DimVector given = c10::contiguous_strides(sizes);
    std::int64_t expected = 1;
    for (std::int64_t dim = permuted.dim() - 1; dim >= 0; expected *= permuted.size(dim--)) {
      bool matches = permuted.size(dim) == 1;
      for (std::size_t source = 0; source < sizes.size(); ++source) {
        matches |= sizes[source] == permuted.size(dim) && given[source] == permuted.stride(dim) &&
                   strides[source] == expected;
      }
      if (!matches) return false;
    }
    return expected == c10::multiply_integers(sizes);
  }
};

thread_local std::optional<KernelLayout> last_output;

}  // namespace

at::Tensor Attention::as_torch_does() const {
  return at::compositeimplicitautograd::scaled_dot_product_attention(
      query, key, value, mask, dropout, causal, scale, grouped);
}

bool is_plain_meta(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kPlain{c10::DispatchKey::Meta, c10::DispatchKey::ADInplaceOrView,
                                       c10::DispatchKey::AutogradMeta};
  return tensor.defined() && tensor.key_set().has_backend(c10::BackendComponent::MetaBit) &&
         (tensor.key_set() | kPlain) == kPlain &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         !tensor._fw_grad(0).defined();
}

at::Tensor fused_on_meta(const Attention& call) {
  const SDPBackend backend = backend_of_a_gpu(call);
  if (backend == SDPBackend::math) return {};
  const Inputs inputs{stand_in(call.query), stand_in(call.key), stand_in(call.value),
                      stand_in(additive_mask(call))};
  const at::Tensor fused = run_kernel(backend, inputs, call);
  // A dispatch mode may return any tensor.
  if (!is_plain_meta(fused) || !fused.is_non_overlapping_and_dense()) return fused;
  at::Tensor output = made_contiguous(fused);
  if (fused.grad_fn()) {
    autograd::set_history(output, make_node<AttentionBackward>(fused.grad_fn(), inputs, call));
  }
  last_output = {fused.storage().getWeakStorageImpl(), c10::DimVector(fused.sizes()),
                 c10::DimVector(fused.strides())};
  return output;
}

at::Tensor heads_joined_without_copy(const at::Tensor& tensor,
                                     std::optional<at::MemoryFormat> format) {
  if (!last_output || format != at::MemoryFormat::Contiguous || !is_plain_meta(tensor) ||
      tensor.storage().unsafeGetStorageImpl() != last_output->storage._unsafe_get_target() ||
      tensor.is_contiguous() || !last_output->is_contiguous(tensor)) {
    return {};
  }
  last_output.reset();
  return made_contiguous(tensor);
}

}  // namespace flopsx

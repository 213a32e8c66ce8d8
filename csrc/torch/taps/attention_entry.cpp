#include "torch/taps/attention_entry.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/strides.h>

#include <limits>

#include "torch/thread/facts.h"
#include "torch/thread/state.h"

namespace flopsx {
namespace {

using at::SDPBackend;

constinit thread_local std::uint64_t masks_noted = 0;

// Fake tensors, export, the compiler and make_fx must see the ops that they always see.
bool is_being_traced() {
  using Mode = c10::impl::TorchDispatchModeKey;
  return is_in_fake_kernel() ||
         std::ranges::any_of(std::array{Mode::FAKE, Mode::PROXY, Mode::FUNCTIONAL}, [](Mode mode) {
           return c10::impl::TorchDispatchModeTLS::get_mode(mode).has_value();
         });
}

// Whether a meta tensor is not a subclass or a vmap or grad wrapper, and has no forward-mode
// tangent, which the fused kernels refuse.
bool is_plain_meta(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kPlain{c10::DispatchKey::Meta, c10::DispatchKey::ADInplaceOrView,
                                       c10::DispatchKey::AutogradMeta};
  return tensor.defined() && tensor.key_set().has_backend(c10::BackendComponent::MetaBit) &&
         (tensor.key_set() | kPlain) == kPlain &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         !tensor._fw_grad(0).defined();
}

struct Attention {
  const at::Tensor &query, &key, &value;
  const std::optional<at::Tensor>& mask;
  double dropout;
  bool causal;
  std::optional<double> scale;
  bool grouped;

  bool has_mask() const { return mask && mask->defined(); }

  std::array<std::int64_t, 4> score_sizes() const {
    return {query.size(0), query.size(1), query.size(2), key.size(2)};
  }

  // The conditions of all fused kernels. An invalid call fails them, and so gets torch's own error.
  bool can_be_fused() const {
    for (const at::Tensor* tensor : {&query, &key, &value}) {
      if (!is_plain_meta(*tensor) || tensor->dim() != 4 || tensor->numel() == 0 ||
          tensor->stride(3) != 1 || tensor->dtype() != query.dtype() ||
          tensor->size(0) != query.size(0)) {
        return false;
      }
    }
    if (has_mask()) {
      if (causal || !is_plain_meta(*mask)) return false;
      const at::ScalarType dtype = mask->scalar_type();
      if (dtype != at::kBool && dtype != at::kFloat && dtype != query.scalar_type()) return false;
      if (!at::is_expandable_to(mask->sizes(), score_sizes())) return false;
    }
    const std::int64_t heads = query.size(1), key_heads = key.size(1);
    return (grouped ? heads % key_heads == 0 : heads == key_heads) && key_heads == value.size(1) &&
           key.size(2) == value.size(2) && query.size(3) == key.size(3) && dropout >= 0 &&
           dropout <= 1;
  }

  SDPBackend backend_of_a_gpu() const {
    at::Context& context = at::globalContext();
    const bool math_first =
        context.userEnabledMathSDP() && context.sDPPriorityOrder()[0] == SDPBackend::math;
    if (math_first || !can_be_fused()) return SDPBackend::math;
    const bool half = query.scalar_type() == at::kHalf || query.scalar_type() == at::kBFloat16;
    if (!half && query.scalar_type() != at::kFloat) return SDPBackend::math;

    // Flash attention would anchor a causal mask at the other corner.
    if (context.userEnabledFlashSDP() && half && !has_mask() && query.size(3) <= 256 &&
        query.size(3) == value.size(3) && (!causal || query.size(2) == key.size(2))) {
      return SDPBackend::flash_attention;
    }
    if (context.userEnabledMemEfficientSDP() && query.size(1) == key.size(1)) {
      return SDPBackend::efficient_attention;
    }
    const bool trains_mask = has_mask() && mask->requires_grad() && c10::GradMode::is_enabled();
    return context.userEnabledCuDNNSDP() && !trains_mask ? SDPBackend::cudnn_attention
                                                         : SDPBackend::math;
  }

  std::optional<at::Tensor> bias() const {
    if (!has_mask()) return std::nullopt;
    if (mask->scalar_type() != at::kBool) return mask->expand(score_sizes());
    const at::Tensor never =
        at::scalar_tensor(-std::numeric_limits<double>::infinity(), query.options());
    return at::where(*mask, 0.0, never).expand(score_sizes());
  }

  at::Tensor fused(SDPBackend backend) const {
    if (backend == SDPBackend::flash_attention) {
      return std::get<0>(at::_scaled_dot_product_flash_attention(query, key, value, dropout, causal,
                                                                 false, scale));
    }
    const bool for_backward = c10::GradMode::is_enabled() &&
                              (query.requires_grad() || key.requires_grad() ||
                               value.requires_grad() || (has_mask() && mask->requires_grad()));
    if (backend == SDPBackend::cudnn_attention) {
      return std::get<0>(at::_scaled_dot_product_cudnn_attention(
          query, key, value, bias(), for_backward, dropout, causal, false, scale));
    }
    at::Tensor output = std::get<0>(at::_scaled_dot_product_efficient_attention(
        query, key, value, bias(), for_backward, dropout, causal, scale));
    // This kernel alone does not follow the query's layout, and a view() of its output might fail.
    if (query.stride(1) > query.stride(2)) {
      const c10::DimVector sizes(output.sizes());
      output.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, c10::contiguous_strides(sizes));
    }
    return output;
  }

  at::Tensor as_torch_does() const {
    return at::compositeimplicitautograd::scaled_dot_product_attention(
        query, key, value, mask, dropout, causal, scale, grouped);
  }
};

at::Tensor enter_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const std::optional<at::Tensor>& mask, double dropout, bool causal,
                           std::optional<double> scale, bool grouped) {
  const Attention call{query, key, value, mask, dropout, causal, scale, grouped};
  const auto is_observed = [] {
    const ThreadState& state = ThreadState::current();
    return state.armed() && !state.in_claimed_op && !state.muted && !is_being_traced();
  };
  if (!is_armed()) return call.as_torch_does();
  if (is_plain_meta(query) && is_observed()) {
    const SDPBackend backend = call.backend_of_a_gpu();
    if (backend != SDPBackend::math) return call.fused(backend);
  }
  const std::uint64_t noted = masks_noted;
  at::Tensor output = call.as_torch_does();
  if ((causal || call.has_mask()) && masks_noted == noted && is_observed()) {
    Recording& recording = *ThreadState::current().recording();
    if (recording.counts_ops) recording.unknown_masks.add(1);
  }
  return output;
}

struct DropWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

std::optional<c10::RegistrationHandleRAII> wrap_attention_entry() {
  using Op = at::_ops::scaled_dot_product_attention;
  if (!std::is_same_v<Op::schema, decltype(enter_attention)>) return {};
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const c10::OperatorName name(Op::name, Op::overload_name);
  const std::string kernels = dispatcher.findSchema(name)->dumpState();
  if (kernels.find("CompositeImplicitAutograd[alias] (inactive)") != kernels.npos) return {};

  // This replaces the composite implementation, since registering at another key would change how
  // export treats the op. torch warns of a replaced implementation only once, so that warning is
  // saved for the user.
  DropWarnings drop;
  const c10::WarningUtils::WarningHandlerGuard dropping(&drop);
  const c10::WarningUtils::WarnAlways always;
  return dispatcher.registerImpl(
      name, c10::DispatchKey::CompositeImplicitAutograd,
      c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(enter_attention)), std::nullopt,
      nullptr, "flopsx");
}

void note_mask(Recording& recording, cost::Mask mask) {
  ++masks_noted;
  if (mask == cost::Mask::unknown) recording.unknown_masks.add(1);
}

}  // namespace flopsx

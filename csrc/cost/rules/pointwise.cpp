// Pointwise ops. An arithmetic operation, a comparison or an elementary function is one FLOP, and
// an op built from several has their sum. Any other op that torch tags as pointwise counts one.
#include <string>

#include "cost/rule.h"
#include "cost/rules/per_element.h"

namespace flopsx::cost {
namespace {

// Adds each op and its _foreach_ variant, which takes lists of tensors.
void add_with_foreach(Rules& rules, std::string_view ops, unsigned flops) {
  rules.add(ops, {per_result_element, {}, flops});
  for (const std::string_view op : split(ops)) {
    rules.add("_foreach_" + std::string(op), {per_operand_element, "self", flops});
  }
}

}  // namespace

void add_pointwise_rules(Rules& rules) {
  add_with_foreach(rules,
                   "abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp "
                   "expm1 floor frac lgamma log log10 log1p log2 maximum minimum mul neg pow "
                   "reciprocal round rsqrt sign sin sinh sqrt sub tan tanh trunc",
                   1);
  add_with_foreach(rules, "addcdiv addcmul lerp", 3);
  add_with_foreach(rules, "sigmoid", kSigmoidFlops);

  const auto add = [&](unsigned flops, std::string_view ops) {
    rules.add(ops, {per_result_element, {}, flops});
  };
  add(1,
      "floor_divide __irshift__ hardshrink_backward hardtanh_backward softshrink_backward "
      "quantized::add quantized::add_out quantized::add_scalar quantized::add_scalar_out "
      "quantized::mul quantized::mul_out quantized::mul_scalar quantized::mul_scalar_out "
      "quantized::clamp quantized::relu6 quantized::threshold _quantized::add onednn::qadd "
      "onednn::qmul inductor::accumulate_grad");
  add(2,
      "leaky_relu leaky_relu_backward _prelu_kernel rrelu_with_noise rrelu_with_noise_functional "
      "rrelu_with_noise_backward hardsigmoid_backward _add_relu quantize_per_tensor "
      "quantize_per_channel quantize_per_tensor_dynamic dequantize quantized::add_relu "
      "quantized::add_relu_out quantized::add_scalar_relu quantized::add_scalar_relu_out "
      "quantized::mul_relu quantized::mul_relu_out quantized::mul_scalar_relu "
      "quantized::mul_scalar_relu_out quantized::leaky_relu quantized::prelu onednn::qadd_relu");
  add(3,
      "elu celu elu_backward hardsigmoid softplus sigmoid_backward tanh_backward logit "
      "logit_backward log_sigmoid_forward _prelu_kernel_backward linalg_cross quantized::elu "
      "quantized::celu quantized::sigmoid");
  add(4,
      "silu glu glu_backward hardswish hardswish_backward softplus_backward log_sigmoid_backward "
      "logaddexp logaddexp2 polar fake_quantize_per_tensor_affine_cachemask "
      "fake_quantize_per_channel_affine_cachemask _fake_quantize_learnable_per_tensor_affine "
      "_fake_quantize_learnable_per_channel_affine "
      "_fake_quantize_learnable_per_tensor_affine_backward "
      "_fake_quantize_learnable_per_channel_affine_backward "
      "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper "
      "_fused_moving_avg_obs_fq_helper_functional quantized::hardswish");
  add(kGeluFlops, "gelu mish");
  add(8, "silu_backward glu_jvp glu_backward_jvp");
  add(10, "gelu_backward mish_backward");

  rules.add(Family::dropout, "native_dropout native_dropout_backward _fused_dropout _masked_scale",
            {per_result_element, {}, 2});
  rules.add("_quantize_tensor _quantize_tensor_dual", {per_operand_element, "input", 2});

  // GradScaler runs these ops beside any optimizer, so they are no sign of a fused optimizer.
  rules.add("_amp_foreach_non_finite_check_and_unscale", {per_operand_element, "self", 2});
  rules.add("_amp_update_scale", {per_operand_element, "self"});
}

}  // namespace flopsx::cost

// Convolutions of every kind. Padding counts as work; stride and dilation show in the shapes.
#include "cost/rule.h"

namespace flopsx::cost {
namespace {

// A weight is (out, in / groups, kernel...), or (in, out / groups, kernel...) when transposed. So
// each element of the output, or of the input when transposed, is multiplied with one slice of the
// weight along its first dimension.
Count convolution_macs(const Operand& narrow_side, const Operand& weight) {
  if (weight.rank < 3) throw Uncountable("not a convolution weight");
  return narrow_side.numel * product(weight.sizes().subspan(1));
}

// Operands: input, weight, bias, transposed. The factor is the fused FLOPs per result element.
template <bool kTransposed = false>
void convolution(const Call& call, Cost& cost) {
  const bool transposed = kTransposed || call[3].is_set();
  cost.macs = convolution_macs(transposed ? call[0] : call.result(), call[1]);
  cost.other_flops = Count{call.result().numel} * (call[2].is_tensor() + call.factor);
}

// Operands: input, weight, grad_output, transposed, output_mask.
template <bool kTransposed = false>
void convolution_backward(const Call& call, Cost& cost) {
  const bool transposed = kTransposed || call[3].is_set();
  // Some back ends return gradients that nobody asked for, so output_mask decides if it is given.
  const auto wanted = [&](std::size_t index) {
    const auto mask = call[4].list();
    return mask.empty() ? call.result(index).is_tensor()
                        : index < mask.size() && mask[index].is_set();
  };
  cost.macs = (wanted(0) + wanted(1)) * convolution_macs(transposed ? call[0] : call[2], call[1]);
  cost.other_flops = wanted(2) ? call[2].numel : 0;
}

// Operands: input, weight, bias. oneDNN may have swapped the weight's first two dimensions.
void reordered_transposed_convolution(const Call& call, Cost& cost) {
  cost.macs = call[0].numel / call[0].size(1) * call[1].numel;
  cost.other_flops = call[2].is_tensor() ? call.result().numel : 0;
}

// The weight is (kernel, in, out).
void time_batch_channel_convolution(const Call& call, Cost& cost) {
  cost.macs = call.result().numel * call[1].size(0) * call[1].size(1);
  cost.other_flops = call.result().numel;
}

}  // namespace

void add_convolution_rules(Rules& rules) {
  rules.add(
      "convolution _convolution convolution_overrideable cudnn_convolution miopen_convolution "
      "miopen_depthwise_convolution mkldnn_convolution _mps_convolution _conv_depthwise2d "
      "conv_depthwise3d _nnpack_spatial_convolution _slow_conv2d_forward slow_conv3d_forward "
      "slow_conv_dilated2d slow_conv_dilated3d",
      contraction(convolution, "0 1 bias? transposed?"));
  rules.add("cudnn_convolution_relu miopen_convolution_relu",
            contraction(convolution, "0 1 bias", 1));
  rules.add("cudnn_convolution_add_relu miopen_convolution_add_relu",
            contraction(convolution, "0 1 bias", 2));
  rules.add(
      "cudnn_convolution_transpose miopen_convolution_transpose _mps_convolution_transpose "
      "slow_conv_transpose2d slow_conv_transpose3d",
      contraction(convolution<true>, "0 1 bias?"));
  rules.add("conv_tbc", contraction(time_batch_channel_convolution, "self weight"));
  rules.add("mkldnn::_convolution_pointwise", contraction(convolution, "X W B"));
  rules.add("mkldnn::_convolution_transpose_pointwise",
            contraction(reordered_transposed_convolution, "X W B"));

  constexpr auto backward_operands = "input|self weight grad_output transposed? output_mask?";
  rules.add(
      "convolution_backward convolution_backward_overrideable _slow_conv2d_backward "
      "mps_convolution_backward",
      contraction(convolution_backward, backward_operands));
  rules.add("mps_convolution_transpose_backward",
            contraction(convolution_backward<true>, backward_operands));

  // Quantized convolutions spend one FLOP on scaling each result element.
  rules.add(
      "quantized::conv1d quantized::conv1d_relu quantized::conv1d_dynamic quantized::conv2d "
      "quantized::conv2d_relu quantized::conv2d_dynamic quantized::conv2d_add "
      "quantized::conv2d_add_relu quantized::conv3d quantized::conv3d_relu "
      "quantized::conv3d_dynamic _quantized::conv2d _quantized::conv2d_relu _quantized::conv3d "
      "_quantized::conv3d_relu onednn::qconv_pointwise onednn::qconv1d_pointwise "
      "onednn::qconv2d_pointwise onednn::qconv3d_pointwise",
      contraction(convolution, "qx packed_weight|weight|qw bias?", 1));
  rules.add(
      "quantized::conv_transpose1d quantized::conv_transpose2d quantized::conv_transpose3d "
      "quantized::conv_transpose1d_dynamic quantized::conv_transpose2d_dynamic "
      "quantized::conv_transpose3d_dynamic _quantized::conv_transpose1d "
      "_quantized::conv_transpose2d",
      contraction(convolution<true>, "qx packed_weight", 1));
}

}  // namespace flopsx::cost

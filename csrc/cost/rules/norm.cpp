// Normalization layers and softmax.
#include "cost/rule.h"
#include "cost/rules/per_element.h"

namespace flopsx::cost {
namespace {

constexpr unsigned kFullNorm = kStatisticsFlops + kNormalizeFlops;

// Two sums with their products, then the three terms of the input's gradient.
constexpr unsigned kFullNormBackward = 8;
constexpr unsigned kRmsNormBackward = 6;

// Operands: input, weight, bias, training. With running statistics, no mean or variance is
// computed.
void norm(const Call& call, Cost& cost) {
  const bool running = call[3].kind == Operand::Kind::boolean && !call[3].is_set();
  const unsigned flops = running ? kNormalizeFlops : call.factor;
  cost.other_flops = Count{call[0].numel} * (flops + call[1].is_tensor() + call[2].is_tensor());
}

// Operands: input, training, output_mask. Results: the gradients of input, weight and bias.
void norm_backward(const Call& call, Cost& cost) {
  const auto wanted = [&](std::size_t index) {
    const auto mask = call[2].list();
    return call.result(index).is_tensor() && (index >= mask.size() || mask[index].is_set());
  };
  const bool running = call[1].kind == Operand::Kind::boolean && !call[1].is_set();
  const unsigned flops = wanted(0) * (running ? 2 : call.factor) + wanted(1) * 2 + wanted(2);
  cost.other_flops = Count{call[0].numel} * flops;
}

}  // namespace

void add_norm_rules(Rules& rules) {
  constexpr auto operands = "0 weight bias? training?";
  rules.add(
      "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit "
      "_native_batch_norm_legit_functional _batch_norm_with_update "
      "_batch_norm_with_update_functional cudnn_batch_norm miopen_batch_norm quantized::layer_norm "
      "quantized::group_norm quantized::instance_norm",
      {norm, operands, kFullNorm});
  rules.add(
      "_native_batch_norm_legit_no_training _batch_norm_no_update batch_norm_elemt "
      "quantized_batch_norm quantized::batch_norm quantized::batch_norm_relu "
      "quantized::batch_norm1d quantized::batch_norm1d_relu quantized::batch_norm2d "
      "quantized::batch_norm2d_relu quantized::batch_norm3d quantized::batch_norm3d_relu "
      "onednn::qbatch_norm2d",
      {norm, operands, kNormalizeFlops});
  rules.add("_fused_rms_norm", {norm, operands, kRmsNormFlops});

  constexpr auto backward_operands = "input train|update? output_mask?";
  rules.add(
      "native_layer_norm_backward native_group_norm_backward native_batch_norm_backward "
      "batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward",
      {norm_backward, backward_operands, kFullNormBackward});
  rules.add("_fused_rms_norm_backward", {norm_backward, backward_operands, kRmsNormBackward});

  // SyncBatchNorm runs the same work in pieces.
  rules.add("batch_norm_stats batch_norm_update_stats",
            {per_operand_element, "input", kStatisticsFlops});
  rules.add("batch_norm_gather_stats batch_norm_gather_stats_with_counts",
            {per_operand_element, "mean", kStatisticsFlops, 0, "input"});
  rules.add("batch_norm_backward_reduce", {per_operand_element, "input", 3});
  rules.add("batch_norm_backward_elemt", {per_operand_element, "input", kFullNormBackward});

  rules.add("_weight_norm_interface renorm", {per_operand_element, "0", kRmsNormFlops});
  rules.add("_weight_norm_interface_backward", {per_operand_element, "0", kRmsNormBackward});

  rules.add(
      Family::softmax,
      "_softmax _log_softmax _safe_softmax _masked_softmax softmax log_softmax _sparse_softmax "
      "_sparse_log_softmax _nested_tensor_softmax_with_shape quantized::softmax",
      {per_operand_element, "0", kSoftmaxFlops});
  rules.add(Family::softmax,
            "_softmax_backward_data _log_softmax_backward_data _masked_softmax_backward "
            "_sparse_softmax_backward_data _sparse_log_softmax_backward_data",
            {per_operand_element, "0", kSoftmaxBackwardFlops});
}

}  // namespace flopsx::cost

// Loss functions.
#include "cost/rule.h"
#include "cost/rules/per_element.h"

namespace flopsx::cost {
namespace {

// Operands: self, target, weight. Only the target's entry in each row is read.
void negative_log_likelihood(const Call& call, Cost& cost) {
  const Operand &scores = call[0], &target = call[1];
  cost.other_flops = Count{target.numel} * (1 + call[2].is_tensor());
  if (scores.numel != 0) cost.bytes += Count{scores.bytes} * target.numel / scores.numel;
}

// Operands: log_probs, targets, target_lengths. Each time step updates 2 S + 1 states for a target
// of S labels, each with a three-way log-sum-exp and an add.
void connectionist_temporal_classification(const Call& call, Cost& cost) {
  Count labels = call[1].numel;
  if (call[2].is_tensor()) {
    cost.upper_bound = call[1].rank == 2;  // padded targets, with their lengths on the device
  } else {
    labels = 0;
    for (const Operand& length : call[2].list()) labels += length.count();
  }
  cost.other_flops = call[0].size(0) * (2 * labels + call[0].size(1)) * call.factor;
}

// Operands: input, weight, and whether the gradient of each is computed along with the loss.
void linear_cross_entropy(const Call& call, Cost& cost) {
  const unsigned gradients = call[2].is_set() + call[3].is_set();
  const Count logits = call[0].leading(1) * call[1].size(0);
  cost.macs = (1 + gradients) * logits * call[0].size(-1);
  cost.other_flops = logits * (kSoftmaxFlops + (gradients ? kSoftmaxBackwardFlops : 0));
}

}  // namespace

void add_loss_rules(Rules& rules) {
  rules.add("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward",
            {negative_log_likelihood, "self target weight", 0, 0, "self"});

  const auto add = [&](unsigned flops, std::string_view ops) {
    rules.add(ops, {per_operand_element, "self", flops});
  };
  add(3, "mse_loss mse_loss_backward");
  add(4,
      "multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward "
      "multilabel_margin_loss_backward");
  add(5,
      "smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward soft_margin_loss "
      "soft_margin_loss_backward binary_cross_entropy_backward");
  add(8, "binary_cross_entropy binary_cross_entropy_with_logits");

  rules.add(Family::product,
            "torch_nn::_linear_cross_entropy_batch_chunked "
            "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction",
            {.formula = linear_cross_entropy,
             .operands = "input linear_weight compute_input_grad? compute_linear_weight_grad?",
             .shaped = 2,
             .only_on_meta = true});

  constexpr auto ctc_operands = "log_probs targets target_lengths";
  rules.add("_ctc_loss", {connectionist_temporal_classification, ctc_operands, 12});
  rules.add("_ctc_loss_backward", {connectionist_temporal_classification, ctc_operands, 24});
  // These two return the gradient as well.
  rules.add("_cudnn_ctc_loss miopen_ctc_loss",
            {connectionist_temporal_classification, ctc_operands, 36});
}

}  // namespace flopsx::cost

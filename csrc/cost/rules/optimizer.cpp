// Fused optimizer steps, in FLOPs for each parameter element.
#include "cost/rule.h"
#include "cost/rules/per_element.h"

namespace flopsx::cost {
namespace {

// Operands: self, weight_decay, amsgrad. The FLOPs are those of the unfused step.
void adam(const Call& call, Cost& cost) {
  cost.other_flops = call[0].elements() * (kAdamFlops + call[1].is_set() + call[2].is_set());
}

// Operands: self, weight_decay, momentum, nesterov.
void sgd(const Call& call, Cost& cost) {
  cost.other_flops =
      call[0].elements() * (1 + call[1].is_set() + 2 * call[2].is_set() + call[3].is_set());
}

void adagrad(const Call& call, Cost& cost) {
  cost.other_flops = call[0].elements() * (kAdagradFlops + call[1].is_set());
}

// The schemas mark the gradients as written, but that only happens when they are unscaled.
template <Formula kFormula>
void step(const Call& call, Cost& cost) {
  kFormula(call, cost);
  if (call.in_place && !call[5].is_tensor()) cost.bytes -= call[4].bytes;
}

}  // namespace

void add_optimizer_rules(Rules& rules) {
  constexpr auto operands = "self weight_decay amsgrad|momentum? nesterov? grads grad_scale";
  rules.add("_fused_adam _fused_adamw", {step<adam>, operands});
  rules.add("_fused_sgd", {step<sgd>, operands});
  rules.add("_fused_adagrad", {step<adagrad>, operands});
}

}  // namespace flopsx::cost

// bitsandbytes: 4-bit and 8-bit products, quantization, and optimizer steps.
#include "cost/libraries/formulas.h"
#include "cost/rules/per_element.h"

namespace flopsx::cost {
namespace {

// Operands: input, the packed weight, bias, the weight's shape. The kernel widens the weight, and
// multiplies in the input's dtype.
void product_4bit(const Call& call, Cost& cost) {
  multiply(call, call[0].leading(1) * call[3].item(0).count(), call[0].size(-1), cost);
}

// Operands: the packed values, the shape that they stand for.
void dequantize_4bit(const Call& call, Cost& cost) {
  if (call[1].kind != Operand::Kind::list) throw Uncountable("the shape is not known");
  cost.other_flops = kQuantizeFlops;
  for (const Operand& size : call[1].list()) cost.other_flops *= size.count();
}

// Operands: the parameter, the second state, the optimizer's name, weight_decay. The factor is the
// FLOPs that convert one state. Each step counts as the one of torch that is most like it: Adam
// with two states, and SGD with momentum or Adagrad with one.
void optimizer_step(const Call& call, Cost& cost) {
  const bool has_name = call[2].kind == Operand::Kind::text;
  const auto name = has_name ? std::string_view(call[2].text, call[2].rank) : "";
  const unsigned states = 1 + call[1].is_tensor();
  const bool is_momentum = name == "momentum" || name == "lars";
  const unsigned flops = states == 2 ? kAdamFlops : is_momentum ? 3 : kAdagradFlops;
  cost.other_flops = elements_of(call[0]) * (flops + call[3].is_set() + states * call.factor);
}

}  // namespace

void add_bitsandbytes_rules(Rules& rules) {
  rules.add("bitsandbytes::gemm_4bit bitsandbytes::gemv_4bit",
            library_product(product_4bit, "A B bias? shapeB"));
  rules.add("bitsandbytes::int8_linear_matmul", library_product(product_by_weight<0>, "A B", 0));
  rules.add("bitsandbytes::int8_scaled_mm", library_product(product_by_weight<0>, "A B bias?"));
  // Of the unquantized input, only the few columns with outliers are read.
  rules.add("bitsandbytes::int8_mixed_scaled_mm",
            library_product(product_by_weight<0>, "CA CB bias?", 1, "A"));

  const auto pointwise = [&](std::string_view ops, std::string_view operands, unsigned flops) {
    rules.add(Family::pointwise, ops, {per_input_element, operands, flops});
  };
  pointwise(
      "bitsandbytes::quantize_4bit bitsandbytes::quantize_blockwise "
      "bitsandbytes::int8_vectorwise_quant",
      "A", kDynamicQuantizeFlops);
  pointwise("bitsandbytes::int8_double_quant", "A", 2 * kDynamicQuantizeFlops);
  pointwise(
      "bitsandbytes::dequantize_blockwise bitsandbytes::int8_vectorwise_dequant "
      "bitsandbytes::int8_mm_dequant",
      "A bias?", kQuantizeFlops);
  rules.add(Family::pointwise, "bitsandbytes::dequantize_4bit", {dequantize_4bit, "A shape"});

  Rule step{.formula = optimizer_step,
            .operands = "p state2 optimizer_name weight_decay?",
            .factor = 0,
            .updated = "p state1 state2 absmax1 absmax2"};
  rules.add(Family::optimizer, "bitsandbytes::optimizer_update_32bit", step);
  step.factor = kQuantizeFlops + kDynamicQuantizeFlops;
  rules.add(Family::optimizer, "bitsandbytes::optimizer_update_8bit_blockwise", step);
}

}  // namespace flopsx::cost

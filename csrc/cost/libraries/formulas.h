// What the rules for other libraries share.
//
// A library's schemas change between releases, so its rules name every argument, and its formulas
// throw if an argument is not of the kind that they expect.
#pragma once

#include "cost/rule.h"

namespace flopsx::cost {

enum class Pass { forward, backward };

// Attention with FlashAttention's layout and argument names.
Rule flash_attention(Pass pass);

inline Count elements_of(const Operand& tensor) { return product(tensor.sizes()); }

// The third operand is the bias. The factor is the FLOPs that scale each result element.
inline void multiply(const Call& call, Count outputs, Count inner, Cost& cost) {
  cost.macs = outputs * inner;
  cost.other_flops = outputs * ((call[2].elements() != 0) + call.factor);
}

// Operands: input, weight, bias. The weight's dimension kDim has kPerElement columns of the result
// in each of its elements.
template <int kDim, unsigned kPerElement = 1>
void product_by_weight(const Call& call, Cost& cost) {
  multiply(call, call[0].leading(1) * call[1].size(kDim) * kPerElement, call[0].size(-1), cost);
}

inline Rule library_product(Formula formula, std::string_view operands, unsigned scales = 1,
                            std::string_view unread = {}) {
  return {formula, operands, scales, 2, unread};
}

// Operands: the input, then up to two optional tensors that take one more FLOP for each element.
inline void per_input_element(const Call& call, Cost& cost) {
  cost.other_flops =
      elements_of(call[0]) * (call.factor + call[1].is_tensor() + call[2].is_tensor());
}

}  // namespace flopsx::cost

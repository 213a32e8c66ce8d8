// Transformer Engine's functions, with the arguments that flopsx/capture/libraries gives them.
#include <algorithm>

#include "cost/libraries/formulas.h"

namespace flopsx::cost {
namespace {

// B is multiplied with A, after each has been transposed if its flag is set. A tensor with more
// than two dimensions stands for a matrix with its last one as the columns.
constexpr auto kOperands = "B A bias transB transA accumulate D? gathers?";
enum Argument { kB, kA, kBias, kTransposesB, kTransposesA, kAccumulates, kD, kGathers };

// Returns the elements of the result and the inner size.
std::pair<Count, Count> sizes_of(const Call& call, const Operand& b, const Operand& a) {
  Count rows = b.leading(1), inner = b.size(-1), same_inner = a.leading(1), columns = a.size(-1);
  if (call[kTransposesB].is_set()) std::swap(rows, inner);
  if (call[kTransposesA].is_set()) std::swap(same_inner, columns);
  if (a.numel == 0 || b.numel == 0) return {0, 0};  // an expert without tokens
  if (inner != same_inner) throw Uncountable("the operands do not fit together");
  return {rows * columns, inner};
}

// A product that adds to its result also reads it.
void accumulate(const Call& call, Count outputs, Count bytes, Cost& cost) {
  if (!call[kAccumulates].is_set()) return;
  cost.other_flops += outputs;
  cost.bytes += bytes;
}

void gemm(const Call& call, Cost& cost) {
  auto [outputs, inner] = sizes_of(call, call[kB], call[kA]);
  // With overlapped communication, the call may gather the other ranks' rows of B itself.
  if (call[kGathers].is_set()) outputs = std::max<Count>(outputs, call.result().numel);
  multiply(call, outputs, inner, cost);
  accumulate(call, outputs, call.result().bytes, cost);
}

void grouped_gemm(const Call& call, Cost& cost) {
  if (call[kB].kind != Operand::Kind::list) throw Uncountable("the groups are not known");
  Count all_outputs = 0;
  for (std::size_t index = 0; index < call[kB].list().size(); ++index) {
    const Operand &b = call[kB].item(index), &a = call[kA].item(index);
    const auto [outputs, inner] = sizes_of(call, b, a);
    cost.macs += outputs * inner;
    all_outputs += outputs;
    if (outputs == 0) cost.bytes -= Count{a.bytes} + b.bytes;
  }
  cost.other_flops = call[kBias].elements() != 0 ? all_outputs : 0;
  accumulate(call, all_outputs, call[kD].bytes, cost);
}

}  // namespace

void add_transformer_engine_rules(Rules& rules) {
  rules.add("transformer_engine_torch::generic_gemm", library_product(gemm, kOperands, 0));
  rules.add("transformer_engine_torch::te_general_grouped_gemm",
            library_product(grouped_gemm, kOperands, 0));
  rules.add(Family::attention, "transformer_engine_torch::fused_attn_fwd",
            flash_attention(Pass::forward));
  rules.add(Family::attention, "transformer_engine_torch::fused_attn_bwd",
            flash_attention(Pass::backward));
}

}  // namespace flopsx::cost

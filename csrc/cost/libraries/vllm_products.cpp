// vLLM's quantized products, and those of its mixtures of experts.
#include <algorithm>
#include <bitset>

#include "cost/libraries/formulas.h"
#include "cost/rules/per_element.h"

namespace flopsx::cost {
namespace {

// Operands: input, weight, bias, the result. With kPerByte = 2, both sides are packed fp4 values.
template <unsigned kPerByte>
void product_into(const Call& call, Cost& cost) {
  multiply(call, elements_of(call[3]), call[0].size(-1) * kPerByte, cost);
  if (kPerByte == 2) cost.precision = Precision::float4;
}

// Operands: input, weight, bias, size_m, size_n, size_k.
void marlin(const Call& call, Cost& cost) {
  if (!call[0].is_tensor()) throw Uncountable("the input is no tensor");
  multiply(call, call[3].count() * call[4].count(), call[5].count(), cost);
}

// The rows that this device's experts get, and how many experts get any.
struct Routing {
  Count rows = 0;
  Count experts = 0;
};

class ExpertCounter {
 public:
  // A negative expert is on another device, or stands for padding.
  void add(std::int64_t expert, Count rows) {
    if (expert < 0 || rows == 0) return;
    routing.rows += rows;
    routing.experts += !seen_.test(expert);  // throws for a number beyond any model's
    seen_.set(expert);
  }

  Routing routing;

 private:
  std::bitset<4096> seen_;
};

// Without the router's choices, every row is multiplied, by as many experts as the rows could
// choose.
Routing at_most(Count rows, Count experts, Cost& cost) {
  cost.lacks_lengths = cost.upper_bound = true;
  return {rows, std::min(rows, experts)};
}

// Leaves out the bytes of idle experts, from operands that have a slice for each expert.
void read_experts(std::initializer_list<const Operand*> stacked, Count used, Cost& cost) {
  const Count experts = (*stacked.begin())->size(0);
  for (const Operand* each : stacked) subtract_unused(cost, each->bytes, used, experts);
}

// Both products of the experts, and the activation between them. Operands: hidden_states, w1, w2,
// topk_ids, expert_map, the flags for 8-bit activations, and the weights' scales.
void fused_experts(const Call& call, Cost& cost) {
  const Operand &first = call[1], &second = call[2];
  const Count choices = elements_of(call[3]), experts = first.size(0), width = call[0].size(-1);
  const bool is_mapped = call[4].is_tensor();
  Routing routing{choices, experts};
  if (call.lengths) {
    const Sizes chosen = (*call.lengths)[0], local = (*call.lengths)[1];
    ExpertCounter counter;
    for (const std::int64_t expert : chosen) {
      const bool is_listed = expert >= 0 && expert < std::ssize(local);
      counter.add(!is_mapped ? expert : is_listed ? local[expert] : -1, 1);
    }
    routing = counter.routing;
  } else if (is_mapped || choices < 16 * experts) {
    // With more rows, hardly an expert is idle, and the choices would fill the buffer for lengths.
    routing = at_most(choices, experts, cost);
  }
  if (first.size(2) == 0) throw Uncountable("the weight is empty");
  const Count hidden = second.size(2) * width / first.size(2);  // both are packed alike
  cost.macs = routing.rows * width * (first.size(1) + hidden);
  cost.other_flops = routing.rows * (hidden * (kSigmoidFlops + 2) + 2 * width);
  read_experts({&first, &second, &call[7], &call[8]}, routing.experts, cost);
  if (call[5].is_set() || call[6].is_set()) cost.precision = Precision::of_weight;
}

// One product, on rows that are sorted by expert and padded to blocks. Operands: input, weight,
// bias, top_k, the rows of a block, the weight's scales, size_n or the result.
void sorted_experts(const Call& call, Cost& cost) {
  const Count rows = call[0].leading(1) * call[3].count(), block = call[4].count();
  Routing routing;
  if (call.lengths && (*call.lengths)[2].size() == 1 && block != 0) {
    const Sizes sorted = (*call.lengths)[0], experts = (*call.lengths)[1];
    const Count padded = std::max<std::int64_t>((*call.lengths)[2][0], 0);
    const Count blocks =
        std::min<Count>(std::min<Count>(padded, sorted.size()) / block, experts.size());
    const auto is_real = [&](std::int64_t row) { return static_cast<Count>(row) < rows; };
    ExpertCounter counter;
    for (std::size_t at = 0; at < blocks; ++at) {
      counter.add(experts[at], std::ranges::count_if(sorted.subspan(at * block, block), is_real));
    }
    routing = counter.routing;
  } else {
    routing = at_most(rows, call[1].size(0), cost);
  }
  const Count columns = call[6].is_tensor() ? call[6].size(-1) : call[6].count();
  multiply(call, routing.rows * columns, call[0].size(-1), cost);
  read_experts({&call[1], &call[2], &call[5]}, routing.experts, cost);
}

// One product, with three sizes for each expert. Operands: input, weight, bias, the result, the
// weight's scales.
template <unsigned kPerByte>
void sized_experts(const Call& call, Cost& cost) {
  const Count experts = call[1].size(0), columns = call[3].size(-1);
  const Count inner = call[0].size(-1) * kPerByte;
  Routing routing;
  if (call.lengths && (*call.lengths)[0].size() == 3 * experts && columns * inner != 0) {
    for (std::size_t expert = 0; expert < experts; ++expert) {
      // The first two sizes may be swapped.
      const Count macs = product((*call.lengths)[0].subspan(3 * expert, 3));
      routing = {routing.rows + macs / (columns * inner), routing.experts + (macs != 0)};
    }
    routing.rows = std::min(routing.rows, call[3].leading(1));
  } else {
    routing = at_most(call[3].leading(1), experts, cost);
  }
  multiply(call, routing.rows * columns, inner, cost);
  read_experts({&call[1], &call[4]}, routing.experts, cost);
  if (kPerByte == 2) cost.precision = Precision::float4;
}

Rule routed(Rule rule, std::string_view lengths) {
  rule.lengths = lengths;
  return rule;
}

void add_expert_rules(Rules& rules) {
  Rule fused = routed(library_product(fused_experts,
                                      "hidden_states w1 w2 topk_ids expert_map? use_fp8_w8a8? "
                                      "use_int8_w8a8? w1_scale? w2_scale?"),
                      "topk_ids expert_map");
  rules.add("vllm::fused_experts vllm::outplace_fused_experts", fused);
  fused.updated = "hidden_states";
  rules.add("vllm::inplace_fused_experts", fused);

  constexpr auto sorting = "sorted_token_ids expert_ids num_tokens_past_padded|num_tokens_post_pad";
  rules.add("_moe_C::moe_wna16_marlin_gemm _moe_C::moe_wna16_gemm",
            routed(library_product(sorted_experts,
                                   "a|input b_q_weight|b_qweight b_bias_or_none? top_k "
                                   "moe_block_size|BLOCK_SIZE_M b_scales? size_n|output",
                                   1, "c_or_none output workspace"),
                   sorting));

  constexpr auto sized =
      "a_tensors|a b_tensors|b bias? out_tensors|out|output b_blockscales|b_group_scales|b_scales?";
  rules.add("_C::cutlass_moe_mm _C::cutlass_w4a8_moe_mm",
            routed(library_product(sized_experts<1>, sized), "problem_sizes"));
  rules.add("_C::cutlass_fp4_group_mm _C::cutlass_mxfp4_group_mm",
            routed(library_product(sized_experts<2>, sized), "problem_sizes"));
}

}  // namespace

void add_vllm_product_rules(Rules& rules) {
  rules.add("_C::cutlass_scaled_mm _C::cutlass_scaled_mm_azp",
            library_product(product_into<1>, "a b bias? out"));
  rules.add("_C::cutlass_scaled_fp4_mm", library_product(product_into<2>, "a b bias? out"));
  rules.add("_C::dsv3_fused_a_gemm _C::fp32_router_gemm _moe_C::dsv3_router_gemm",
            library_product(product_into<1>, "mat_a mat_b bias? output", 0));
  rules.add(
      "vllm::rocm_unquantized_gemm vllm::rocm_unquantized_gemm_impl "
      "vllm::cuda_skinny_unquantized_gemm",
      library_product(product_by_weight<0>, "x weight bias?", 0));

  rules.add("_rocm_C::wvSplitK _rocm_C::LLMM1",
            library_product(product_by_weight<0>, "in_b in_a in_bias?", 0));

  // These widen a packed weight, and multiply in the input's dtype.
  rules.add("_C::marlin_gemm _C::gptq_marlin_gemm _C::gptq_marlin_24_gemm _C::fp8_marlin_gemm",
            library_product(marlin, "a b_q_weight b_bias_or_none? size_m size_n size_k", 1,
                            "c_or_none workspace"));
  rules.add("_C::machete_mm _C::cutlass_w4a8_mm", library_product(product_by_weight<1>, "A B"));
  rules.add("_C::gptq_gemm", library_product(product_by_weight<1>, "a b_q_weight"));
  rules.add("_C::awq_gemm", library_product(product_by_weight<1, 8>, "_in_feats _kernel"));
  add_expert_rules(rules);
}

}  // namespace flopsx::cost

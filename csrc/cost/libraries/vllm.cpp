// vLLM's ops other than products: paged attention, cache writes, norms, activations and routing.
#include <algorithm>

#include "cost/libraries/formulas.h"
#include "cost/rules/per_element.h"

namespace flopsx::cost {
namespace {

// One query for each sequence. Operands: query, the two caches, the sequences' lengths, block_size,
// max_seq_len, the stride of a block-sparse mask.
void paged_attention(const Call& call, Cost& cost) {
  const Count sequences = elements_of(call[3]);
  Count keys = 0;
  const Sizes starts = call.lengths ? (*call.lengths)[1] : Sizes{};
  if (call.lengths && (starts.empty() || starts.size() > sequences)) {
    for (std::size_t at = 0; at < sequences; ++at) {
      // Another kernel takes the sequences that have several queries.
      if (!starts.empty() && starts[at + 1] - starts[at] != 1) continue;
      keys += std::max<std::int64_t>((*call.lengths)[0][at], 0);
    }
  } else {
    keys = sequences * call[5].count();
    cost.lacks_lengths = cost.upper_bound = true;
  }
  const Count scores = call[0].size(-2) * keys;
  cost.macs = scores * 2 * call[0].size(-1);
  cost.other_flops = scores * kFlopsPerScore;
  const Count stored = call[1].size(0) * call[4].count();
  const Count caches = Count{call[1].bytes} + call[2].bytes;
  subtract_unused(cost, caches, keys, stored);
  if (call[6].is_set() && call[6].count() > 1) cost.mask = Mask::unknown;
}

// Operands: key, value, the cache, slot_mapping. Tokens beyond the slots are padding.
void write_to_cache(const Call& call, Cost& cost) {
  const Count tokens = call[0].size(0), slots = std::min(tokens, elements_of(call[3]));
  if (tokens == 0) return;
  const Count written = (elements_of(call[0]) + elements_of(call[1])) * call[2].bytes_per_element();
  cost.bytes = (written + call[0].bytes + call[1].bytes) * slots / tokens + call[3].bytes;
}

// Operands: query, key, head_size, the table of cosines and sines, positions. The table's width is
// the part of a head that is rotated, with two products and a sum for each element.
void rotary_embedding(const Call& call, Cost& cost) {
  if (call[2].count() == 0) throw Uncountable("a head is empty");
  const Count heads = (elements_of(call[0]) + call[1].elements()) / call[2].count();
  const Count width = call[3].size(-1);
  cost.other_flops = 3 * heads * width;
  cost.bytes = 2 * heads * width * call[0].bytes_per_element() + call[4].bytes +
               elements_of(call[4]) * width * call[3].bytes_per_element();
}

// The input has a gate and a value for each result element.
void gated(const Call& call, Cost& cost) {
  cost.other_flops = elements_of(call[0]) / 2 * (call.factor + 1);
}

constexpr unsigned kSiluFlops = kSigmoidFlops + 1;

void add_norms(Rules& rules) {
  const auto add = [&](std::string_view ops, unsigned flops, std::string_view updated) {
    rules.add(Family::normalization, ops,
              {.formula = per_input_element,
               .operands = "input weight residual?",
               .factor = kRmsNormFlops + flops,
               .updated = updated});
  };
  add("_C::rms_norm", 0, {});
  add("_C::fused_add_rms_norm", 0, "input residual");
  add("_C::rms_norm_static_fp8_quant _C::fused_add_rms_norm_static_fp8_quant", kQuantizeFlops,
      "residual");
  add("_C::rms_norm_dynamic_per_token_quant _C::rms_norm_per_block_quant", kDynamicQuantizeFlops,
      "residual");
}

void add_pointwise(Rules& rules) {
  rules.add("_C::silu_and_mul _C::mul_and_silu", {gated, "input", kSiluFlops});
  rules.add("_C::gelu_and_mul _C::gelu_tanh_and_mul", {gated, "input", kGeluFlops});
  rules.add("_C::fatrelu_and_mul", {gated, "input", 1});
  rules.add("_C::swigluoai_and_mul _C::silu_and_mul_with_clamp", {gated, "input", kSiluFlops + 4});
  rules.add("_C::silu_and_mul_quant", {gated, "input", kSiluFlops + kQuantizeFlops});
  rules.add(
      "_C::silu_and_mul_per_block_quant _C::silu_and_mul_nvfp4_quant "
      "_C::silu_and_mul_scaled_fp4_experts_quant _C::silu_and_mul_mxfp4_experts_quant",
      {gated, "input", kSiluFlops + kDynamicQuantizeFlops});
  rules.add("_C::gelu_new _C::gelu_fast _C::gelu_quick", {per_input_element, "input", kGeluFlops});
  rules.add("_C::relu_squared", {per_input_element, "input", 2});

  rules.add("_C::static_scaled_fp8_quant _C::static_scaled_int8_quant",
            {per_input_element, "input", kQuantizeFlops});
  rules.add(
      "_C::dynamic_scaled_fp8_quant _C::dynamic_per_token_scaled_fp8_quant "
      "_C::dynamic_scaled_int8_quant _C::per_token_group_fp8_quant "
      "_C::per_token_group_fp8_quant_packed _C::per_token_group_quant_int8 _C::scaled_fp4_quant "
      "_C::scaled_fp4_experts_quant _C::mxfp4_experts_quant",
      {per_input_element, "input", kDynamicQuantizeFlops});
  rules.add("_C::awq_dequantize", {per_input_element, "_kernel", 8 * kQuantizeFlops});

  rules.add("_C::rotary_embedding",
            {rotary_embedding, "query key head_size cos_sin_cache positions"});
  rules.add("_C::merge_attn_states", {per_input_element, "prefix_output", 3});
  rules.add("_C::apply_repetition_penalties_",
            {.formula = per_input_element, .operands = "logits", .factor = 2, .updated = "logits"});
}

void add_routing(Rules& rules) {
  rules.add(Family::softmax, "_moe_C::topk_softmax",
            {per_input_element, "gating_output", kSoftmaxFlops + 1});
  rules.add(Family::sort, "_moe_C::topk_sigmoid _moe_C::grouped_topk",
            {per_input_element, "gating_output|scores", kSigmoidFlops + 1});
  rules.add(Family::reduction, "_moe_C::moe_sum", {per_input_element, "input", 1});
  rules.add(Family::reduction, "_moe_C::moe_unpermute",
            {per_input_element, "permuted_hidden_states", 2});
  rules.add(Family::indexing,
            "_moe_C::moe_align_block_size _moe_C::moe_permute _moe_C::moe_permute_with_scratch "
            "_moe_C::shuffle_rows _C::get_cutlass_moe_mm_data "
            "_C::get_cutlass_moe_mm_problem_sizes_from_expert_offsets",
            {bytes_only, "input|input_tensor|topk_ids|expert_first_token_offset"});
}

}  // namespace

void add_vllm_rules(Rules& rules) {
  rules.add(Family::attention,
            "_C::paged_attention_v1 _C::paged_attention_v2 _rocm_C::paged_attention",
            {paged_attention,
             "query key_cache value_cache seq_lens|context_lens block_size "
             "max_seq_len|max_context_len blocksparse_vert_stride?",
             0, 1, "exp_sums max_logits tmp_out", "seq_lens|context_lens query_start_loc"});
  rules.add(Family::indexing,
            "_C_cache_ops::reshape_and_cache _C_cache_ops::reshape_and_cache_flash "
            "_C_cache_ops::concat_and_cache_mla",
            {write_to_cache, "key|kv_c value|k_pe key_cache|kv_cache slot_mapping"});
  // A lookup reads as much of the weight as it writes.
  rules.add(Family::indexing, "_C::vocab_parallel_embedding",
            {.formula = bytes_only, .operands = "out", .unread = "weight", .updated = "out"});
  add_norms(rules);
  add_pointwise(rules);
  add_routing(rules);

  // These return views, although their schemas do not say so.
  rules.add("_C::weak_ref_tensor _C::get_cuda_view_from_cpu_tensor", {});
}

}  // namespace flopsx::cost

// Fused attention ops and fused transformer layers. Attention is counted as dense within each
// sequence, and the MACs that a mask removes are reported separately.
#include <algorithm>

#include "cost/libraries/formulas.h"
#include "cost/rule.h"
#include "cost/rules/band.h"
#include "cost/rules/per_element.h"

namespace flopsx::cost {
namespace {

enum class Order { heads_first, sequence_first };  // (batch, heads, length, width) or swapped

constexpr auto kOperands =
    "query|q key|k value|v is_causal|causal|custom_mask_type? window_size_left? window_size_right? "
    "window_size? attn_mask|attn_bias|bias? cum_seq_q|cu_seqlens_q|cu_seq_q? "
    "seqused_k|sequed_k|seqlen_k? block_table|page_table? max_q|max_seqlen_q? max_k|max_seqlen_k? "
    "cum_seq_k|cu_seqlens_k|cu_seq_k? seqused_q|sequed_q? leftpad_k? k_new? qv|q_v? "
    "attention_chunk? bottom_right_diagonal?";
enum Argument {
  kQuery,
  kKey,
  kValue,
  kCausal,
  kLeft,
  kRight,
  kWindow,
  kMaskTensor,
  kOffsets,
  kKeysInUse,
  kPages,
  kLongestQuery,
  kLongestKey,
  kKeyOffsets,
  kQueriesInUse,
  kPadding,     // the keys at the start of each sequence that are skipped
  kNewKeys,     // keys that are appended to the cache before attention
  kValueQuery,  // a second query, which latent attention multiplies with the values
  kChunk,
  kAtBottomRight
};

// Where the queries and the keys of each sequence start, how many keys and queries are in use, the
// padding, and where the new keys start. FlashAttention 3's backward op has the spelling "sequed".
constexpr auto kLengths =
    "cum_seq_q|cu_seqlens_q|cu_seq_q cum_seq_k|cu_seqlens_k|cu_seq_k seqused_k|sequed_k|seqlen_k "
    "seqused_q|sequed_q leftpad_k cu_seqlens_k_new";

// Flash attention marks an unlimited side of the window with a negative size or None.
std::optional<Count> window_side(const Operand& size) {
  const bool negative = size.kind == Operand::Kind::integer && size.integer < 0;
  if (negative || size.kind == Operand::Kind::none) return std::nullopt;
  return size.count();
}

Band band_of(const Call& call, Corner corner) {
  const Operand &causal = call[kCausal], &window = call[kWindow];
  Band band{corner, window_side(call[kLeft]), window_side(call[kRight])};
  if (window.kind == Operand::Kind::list) {
    band = {corner, window_side(window.item(0)), window_side(window.item(1))};
  } else if (const auto keys = window_side(window); keys && *keys != 0) {
    band.before = *keys - 1;  // the memory-efficient kernel's window includes the diagonal
  }
  // The memory-efficient kernel's mask type also says where the diagonal is anchored.
  if (causal.kind == Operand::Kind::integer && causal.integer == 2) {
    band.corner = Corner::bottom_right;
  }
  if (call[kAtBottomRight].kind == Operand::Kind::boolean) {
    band.corner = call[kAtBottomRight].is_set() ? Corner::bottom_right : Corner::top_left;
  }
  if (causal.is_set()) band.after = 0;
  if (call[kChunk].is_set()) band.chunk = call[kChunk].count();
  return band;
}

struct Scores {
  void add(Count problems, Count queries, Count keys) {
    all += problems * queries * keys;
    if (band.masks()) masked += problems * (queries * keys - band.kept(queries, keys));
  }

  Band band;
  Count all = 0;
  Count masked = 0;
};

// One sequence, or one head, may be broadcast over those of the other operand.
void add_nested(const Operand& query, const Operand& key, Scores& scores) {
  for (std::uint64_t index = 0; index < std::max(query.parts, key.parts); ++index) {
    const Operand queries = query.part(query.parts == 1 ? 0 : index);
    const Operand keys = key.part(key.parts == 1 ? 0 : index);
    scores.add(std::max(queries.leading(2), keys.leading(2)), queries.size(-2), keys.size(-2));
  }
}

bool are_offsets(Sizes offsets, Count sequences, Count tokens) {
  return offsets.size() == sequences + 1 && offsets.front() >= 0 &&
         std::ranges::is_sorted(offsets) && static_cast<Count>(offsets.back()) <= tokens;
}

// The most keys that a sequence can have, by the shapes alone.
Count most_keys(const Call& call) {
  const Operand& key = call[kKey];
  if (key.rank != 4) return key.leading(2);
  return key.size(1) * (call[kPages].is_tensor() ? call[kPages].size(-1) : 1);
}

// Of a cache, only the keys and values in use are read.
void read_from_cache(const Call& call, Count keys, Cost& cost) {
  const Count stored = call[kKey].leading(2), whole = Count{call[kKey].bytes} + call[kValue].bytes;
  subtract_unused(cost, whole, keys, stored);
}

// Counts sequences of different lengths, laid out as (tokens..., heads, width). Returns false if
// the lengths are not known.
bool add_by_lengths(const Call& call, bool packed, Scores& scores, Cost& cost) {
  if (!call.lengths) return false;
  const Operand &query = call[kQuery], &key = call[kKey], &new_keys = call[kNewKeys];
  const auto [query_offsets, key_offsets, keys_in_use, queries_in_use, padding, new_offsets] =
      *call.lengths;
  const Count sequences = packed ? call[kOffsets].numel - 1 : query.leading(3);
  const bool cached = call[kKeysInUse].is_tensor(), paged = call[kPages].is_tensor();
  const bool by_offsets = !cached && call[kKeyOffsets].is_tensor();
  const auto is_valid = [&](Argument argument, Sizes lengths) {
    return !call[argument].is_tensor() ||
           (lengths.size() == sequences &&
            std::ranges::all_of(lengths, [](auto n) { return n >= 0; }));
  };
  if (!is_valid(kKeysInUse, keys_in_use) || !is_valid(kQueriesInUse, queries_in_use) ||
      !is_valid(kPadding, padding) || (!cached && !by_offsets && key.rank != 4) ||
      (packed && !are_offsets(query_offsets, sequences, query.leading(2))) ||
      (by_offsets && !are_offsets(key_offsets, sequences, paged ? ~Count{0} : key.leading(2))) ||
      (new_keys.rank == 3 && !are_offsets(new_offsets, sequences, new_keys.size(0)))) {
    return false;
  }
  Count all_keys = 0;
  for (std::size_t at = 0; at < sequences; ++at) {
    const auto between = [at](Sizes offsets) -> Count { return offsets[at + 1] - offsets[at]; };
    Count queries = packed ? between(query_offsets) : query.size(-3);
    if (!queries_in_use.empty()) queries = std::min<Count>(queries, queries_in_use[at]);
    Count keys = cached ? keys_in_use[at] : by_offsets ? between(key_offsets) : most_keys(call);
    if (!padding.empty()) keys -= std::min<Count>(keys, padding[at]);
    if (new_keys.is_tensor()) keys += new_keys.rank == 3 ? between(new_offsets) : new_keys.size(1);
    scores.add(query.size(-2), queries, keys);
    all_keys += keys;
  }
  if (cached || paged) read_from_cache(call, all_keys, cost);
  return true;
}

// Counts as if each query attended to the longest key sequence. That is exact when the longest
// length times the number of sequences equals the total number of keys.
void add_by_longest(const Call& call, bool packed, Scores& scores, Cost& cost) {
  const Operand &query = call[kQuery], &key = call[kKey];
  const bool paged = call[kPages].is_tensor(), cached = call[kKeysInUse].is_tensor();
  const Count sequences = packed ? call[kOffsets].numel - 1 : query.leading(3);
  const Count queries = query.leading(2);
  Count keys = most_keys(call);
  if (call[kLongestKey].is_set() && (packed || paged || key.rank == 3)) {
    keys = call[kLongestKey].count();
  }
  const bool uses_all =
      !paged && !cached && !call[kPadding].is_tensor() && !call[kQueriesInUse].is_tensor();
  const bool even_keys = uses_all && sequences * keys == key.leading(2);
  const Count longest = call[kLongestQuery].is_set() ? call[kLongestQuery].count() : keys;
  const bool even_queries = sequences * longest == queries;
  cost.lacks_lengths = true;
  if (even_keys && even_queries) {
    scores.add(sequences * query.size(-2), queries / sequences, keys);
  } else {
    scores.all = query.size(-2) * queries * keys;
    cost.upper_bound = !even_keys || scores.band.masks();
  }
  if (cached || paged) read_from_cache(call, sequences * keys, cost);
}

void add_scores(const Call& call, Order order, Scores& scores, Cost& cost) {
  const Operand &query = call[kQuery], &key = call[kKey];
  if (query.is_nested()) return add_nested(query, key, scores);
  const bool packed =
      call[kOffsets].numel > 1 && (order == Order::sequence_first || query.rank == 3);
  const bool packed_keys = call[kKeyOffsets].numel > 1 && order == Order::sequence_first;
  if (packed || packed_keys || call[kPages].is_tensor() || call[kKeysInUse].numel != 0 ||
      call[kQueriesInUse].numel != 0 || call[kPadding].numel != 0) {
    if (!add_by_lengths(call, packed, scores, cost)) add_by_longest(call, packed, scores, cost);
  } else if (order == Order::heads_first) {
    scores.add(query.leading(2), query.size(-2), key.size(-2));
  } else {
    scores.add(query.leading(3) * query.size(-2), query.size(-3), key.size(-3));
    read_from_cache(call, query.leading(3) * key.size(-3), cost);
  }
}

Count width(const Operand& operand) {
  return (operand.is_nested() ? operand.part(0) : operand).size(-1);
}

template <Order kOrder, Corner kCorner, bool kBackward>
void attention(const Call& call, Cost& cost) {
  Scores scores{band_of(call, kCorner)};
  add_scores(call, kOrder, scores, cost);
  const Count second = call[kValueQuery].is_tensor() ? width(call[kValueQuery]) : 0;
  const Count macs_per_score =
      (width(call[kQuery]) + second + width(call[kValue])) * (kBackward ? 2 : 1);
  cost.macs = scores.all * macs_per_score;
  cost.masked_macs = scores.masked * macs_per_score;
  cost.other_flops = scores.all * (kBackward ? 1 + kSoftmaxBackwardFlops : kFlopsPerScore);
  if (kBackward) {
    // Forward kept no scores, so backward recomputes, scales, shifts and exponentiates them.
    cost.recomputed_macs = scores.all * width(call[kQuery]);
    cost.recomputed_masked_macs = scores.masked * width(call[kQuery]);
    cost.recomputed_flops = scores.all * 3;
  } else if (call[kMaskTensor].numel != 0) {
    cost.mask = Mask::unknown;
  } else if (scores.band.masks()) {
    cost.mask = Mask::known;
  }
}

// Four projections and the attention between them, for (batch, length, embedding) or nested input.
void add_multi_head(const Operand& query, const Operand& key, Count heads, Cost& cost) {
  if (query.is_nested()) {
    for (std::uint64_t index = 0; index < query.parts; ++index) {
      add_multi_head(query.part(index), key.part(index), heads, cost);
    }
    return;
  }
  const Count embedding = query.size(-1);
  const Count projected = 2 * (Count{query.numel} + key.numel);
  const Count pairs = query.leading(1) * key.size(-2);
  cost.macs += projected * embedding + 2 * pairs * embedding;
  cost.other_flops += projected + pairs * heads * kFlopsPerScore;
}

// Operands: query, key, value, heads, mask.
void multi_head_attention(const Call& call, Cost& cost) {
  if (call[4].is_tensor()) cost.mask = Mask::unknown;
  add_multi_head(call[0], call[1], call[3].count(), cost);
}

// Operands: src, the first feed-forward weight, heads, use_gelu, mask.
void encoder_layer(const Call& call, Cost& cost) {
  if (call[4].is_tensor()) cost.mask = Mask::unknown;
  const Count elements = call[0].numel;
  const Count hidden = elements / call[1].size(1) * call[1].size(0);
  add_multi_head(call[0], call[0], call[2].count(), cost);
  cost.macs += 2 * hidden * call[1].size(1);
  constexpr unsigned kResidualAndNorm = 1 + kStatisticsFlops + kNormalizeFlops + 2;
  cost.other_flops += hidden * (1 + (call[3].is_set() ? kGeluFlops : 1)) + elements +
                      2 * elements * kResidualAndNorm;
}

template <Order kOrder, Corner kCorner>
void add_kernel(Rules& rules, std::string_view forward, std::string_view backward,
                bool only_on_meta = false) {
  rules.add(forward,
            {attention<kOrder, kCorner, false>, kOperands, 0, 3, "out", kLengths, only_on_meta});
  rules.add(backward,
            {attention<kOrder, kCorner, true>, kOperands, 0, 3, {}, kLengths, only_on_meta});
}

// A library's tensors are (batch, length, heads, width), or (tokens, heads, width) with offsets.
template <bool kBackward>
void library_attention(const Call& call, Cost& cost) {
  for (const auto& [tensor, offsets] : {std::pair{kQuery, kOffsets}, {kKey, kKeyOffsets}}) {
    const std::size_t rank = call[tensor].sizes().size();
    if (rank != 4 && !(rank == 3 && call[offsets].is_tensor())) {
      throw Uncountable("the layout is not known");
    }
  }
  if (call[kQuery].rank == 3 && call[kOffsets].numel < 2) return;  // there is no sequence
  attention<Order::sequence_first, Corner::bottom_right, kBackward>(call, cost);
  if (!kBackward && call[kCausal].kind == Operand::Kind::none) cost.mask = Mask::unknown;
}

}  // namespace

Rule flash_attention(Pass pass) {
  const bool is_backward = pass == Pass::backward;
  return {.formula = is_backward ? library_attention<true> : library_attention<false>,
          .operands = kOperands,
          .factor = 0,
          .shaped = 3,
          .unread = is_backward ? "" : "out|out_ rotary_cos rotary_sin",
          .lengths = kLengths,
          .updated = "k_new v_new"};
}

void add_attention_rules(Rules& rules) {
  add_kernel<Order::heads_first, Corner::top_left>(
      rules,
      "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention "
      "_scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable "
      "_scaled_dot_product_attention_math_for_mps _cudnn_attention_forward "
      "_cudnn_attention_forward_no_dropout_inplace _triton_scaled_dot_attention",
      "_scaled_dot_product_flash_attention_for_cpu_backward "
      "_scaled_dot_product_efficient_attention_backward "
      "_scaled_dot_product_cudnn_attention_backward "
      "_scaled_dot_product_fused_attention_overrideable_backward _cudnn_attention_backward");
  add_kernel<Order::heads_first, Corner::bottom_right>(
      rules, "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward");
  add_kernel<Order::sequence_first, Corner::bottom_right>(
      rules, "_flash_attention_forward _flash_attention_forward_no_dropout_inplace",
      "_flash_attention_backward");
  add_kernel<Order::sequence_first, Corner::top_left>(rules, "_efficient_attention_forward",
                                                      "_efficient_attention_backward");
  // varlen_attn's ops call one of the ops above, except on the meta device.
  add_kernel<Order::sequence_first, Corner::bottom_right>(
      rules, "torch_attn::_varlen_attn torch_attn::_varlen_attn_out",
      "torch_attn::_varlen_attn_backward", /*only_on_meta=*/true);

  rules.add(Family::transformer_layer, "_native_multi_head_attention _triton_multi_head_attention",
            {multi_head_attention, "query key value num_head mask?", 0, 3});
  rules.add(Family::transformer_layer, "_transformer_encoder_layer_fwd",
            {.formula = encoder_layer,
             .operands = "src ffn_weight_1 num_heads use_gelu mask?",
             .factor = 0,
             .shaped = 2,
             .spans_modules = true});
  rules.add(Family::pointwise, "_transform_bias_rescale_qkv", {per_operand_element, "qkv"});
}

}  // namespace flopsx::cost

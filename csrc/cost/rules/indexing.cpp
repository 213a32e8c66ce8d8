// Lookups and scattered updates. They touch only the elements that they address.
#include <algorithm>

#include "cost/rule.h"

namespace flopsx::cost {
namespace {

// A quantized table's row ends with its scale and offset: two floats at 8 bits, or else two halves.
Count quantized_row_bytes(Count width, unsigned bits) {
  return (width * bits + 7) / 8 + (bits == 8 ? 8 : 4);
}

void lookup(const Call& call, Cost& cost) { cost.bytes += call.result().bytes; }

// The factor is the table's bits for each element.
void quantized_lookup(const Call& call, Cost& cost) {
  const Operand& rows = call.result();
  cost.bytes += rows.leading(1) * quantized_row_bytes(rows.size(-1), call.factor);
}

// Operands: weight, indices, per_sample_weights. The rows taken are summed, or compared. The factor
// is a quantized table's bits for each element.
void bag(const Call& call, Cost& cost) {
  const Count elements = call[1].numel * call.result().size(-1);
  cost.other_flops = elements * (1 + call[2].is_tensor());
  cost.bytes += call.factor
                    ? call[1].numel * quantized_row_bytes(call.result().size(-1), call.factor)
                    : elements * call[0].bytes_per_element();
}

// Operands: grad, indices, per_sample_weights.
void bag_backward(const Call& call, Cost& cost) {
  cost.other_flops = call[1].numel * call[0].size(-1) * (call.factor + call[2].is_tensor());
}

void renormalize_rows(const Call& call, Cost& cost) {
  const Count elements = call[1].numel * call[0].size(-1);
  cost.other_flops = elements * 3;
  cost.bytes = call[1].bytes + 2 * elements * call[0].bytes_per_element();
}

// Counts an update of `elements` of the first operand. In place, the rest of it is not touched.
void update(const Call& call, Count elements, bool combines, Cost& cost) {
  cost.other_flops = combines ? elements : 0;
  if (!call.in_place) return;
  const Count touched = elements * call[0].bytes_per_element();
  cost.bytes = cost.bytes - call[0].bytes - call.result().bytes + touched * (combines ? 2 : 1);
}

// Operands: self, one value for each update, and whether updates combine with what is there. The
// factor is 1 if they always do.
void scatter(const Call& call, Cost& cost) {
  update(call, call[1].numel, call.factor != 0 || call[2].is_set(), cost);
}

// The number of elements that the integer indices have once they are broadcast against each other.
Count broadcast_size(std::span<const Operand> indices) {
  std::int64_t rank = 0;
  for (const Operand& index : indices) rank = std::max<std::int64_t>(rank, index.rank);
  Count positions = 1;
  for (std::int64_t back = 1; back <= rank; ++back) {
    Count size = 1;
    for (const Operand& index : indices) {
      const bool has_dimension = index.is_tensor() && !index.is_mask && index.rank >= back;
      if (has_dimension && index.size(-back) != 1) size = index.size(-back);
    }
    positions *= size;
  }
  return positions;
}

// Operands: self, indices, values, accumulate. The values may be broadcast over the indices.
void index_put(const Call& call, Cost& cost) {
  Count slice = call[0].numel, masked = 0;
  std::int64_t dim = 0;
  for (const Operand& index : call[1].list()) {
    const std::uint32_t spanned = index.is_mask ? index.rank : 1;
    for (std::uint32_t step = 0; step < spanned; ++step, ++dim) {
      if (index.is_tensor() && slice != 0) slice /= call[0].size(dim);
    }
    if (index.is_mask) masked = std::max<Count>(masked, index.numel);
  }
  // A mask's number of true values is on the device. Unless there is a value for each of them, the
  // mask's full size is used instead.
  const bool has_value_each = masked != 0 && call[2].numel > slice;
  const Count positions = std::max(masked, broadcast_size(call[1].list()));
  update(call, has_value_each ? Count{call[2].numel} : positions * slice, call[3].is_set(), cost);
}

}  // namespace

void add_indexing_rules(Rules& rules) {
  rules.add(
      "embedding index _unsafe_index _unsafe_masked_index index_select gather take masked_select",
      {lookup, {}, 0, 0, "0"});
  rules.add("quantized::embedding_byte", {quantized_lookup, {}, 8, 0, "0"});
  rules.add("quantized::embedding_4bit", {quantized_lookup, {}, 4, 0, "0"});
  rules.add("embedding_dense_backward", {per_operand_element, "grad_output"});
  rules.add("embedding_renorm", {renormalize_rows, "self indices"});
  const auto add_bags = [&](unsigned bits, std::string_view ops) {
    rules.add(ops, {bag, "0 indices per_sample_weights", bits, 0, "0"});
  };
  add_bags(0, "_embedding_bag _embedding_bag_forward_only");
  add_bags(8, "quantized::embedding_bag_byte quantized::embedding_bag_byte_rowwise_offsets");
  add_bags(4, "quantized::embedding_bag_4bit quantized::embedding_bag_4bit_rowwise_offsets");
  add_bags(2, "quantized::embedding_bag_2bit_rowwise_offsets");
  rules.add("_embedding_bag_backward _embedding_bag_dense_backward",
            {bag_backward, "grad indices per_sample_weights", 1});
  rules.add("_embedding_bag_per_sample_weights_backward",
            {bag_backward, "grad indices", 2, 0, "weight"});

  rules.add("scatter put", {scatter, "self index reduce|accumulate?", 0});
  rules.add("scatter_add scatter_reduce", {scatter, "self index", 1});
  rules.add("index_copy", {scatter, "self source", 0});
  rules.add("index_add index_reduce", {scatter, "self source", 1});
  rules.add("index_put _index_put_impl _unsafe_index_put",
            {index_put, "self indices values accumulate"});
  rules.add("_unsafe_masked_index_put_accumulate", {per_operand_element, "values"});
}

}  // namespace flopsx::cost

// Reductions, scans, sorts and distances.
#include <algorithm>
#include <bit>

#include "cost/rule.h"

namespace flopsx::cost {
namespace {

// Comparisons in a binary search among `length` sorted values.
unsigned search_depth(Count length) {
  return length < 2 ? 0
                    : static_cast<unsigned>(std::bit_width(static_cast<std::uint64_t>(length - 1)));
}

// Operands: self, dim. Without a dimension the whole tensor is sorted.
void sort(const Call& call, Cost& cost) {
  const bool along_dim = call[1].kind == Operand::Kind::integer && call[0].rank != 0;
  const Count length = along_dim ? call[0].size(call[1].integer) : call[0].numel;
  cost.other_flops = Count{call[0].numel} * search_depth(length);
}

void sorted_search(const Call& call, Cost& cost) {
  cost.other_flops = Count{call.result().numel} * search_depth(call[0].size(-1) + 1);
}

void membership(const Call& call, Cost& cost) {
  cost.other_flops = Count{call.result().numel} * search_depth(call[0].elements() + 1);
}

// Operands: the points, and the distances if they are not the result.
void pairwise_distance(const Call& call, Cost& cost) {
  const Operand& distances = call[1].is_tensor() ? call[1] : call.result();
  cost.other_flops = distances.numel * call[0].size(-1) * call.factor;
}

void trace(const Call& call, Cost& cost) {
  cost.other_flops = std::min(call[0].size(0), call[0].size(1));
  cost.bytes = cost.other_flops * call[0].bytes_per_element() + call.result().bytes;
}

}  // namespace

void add_reduction_rules(Rules& rules) {
  const auto add = [&](unsigned flops, std::string_view ops) {
    rules.add(ops, {per_operand_element, "0", flops});
  };
  add(1,
      "sum nansum mean prod all any amax amin argmax argmin max min count_nonzero "
      "_is_all_true _is_any_true cumsum cumprod cummax cummin _cummax_helper "
      "_cummin_helper bincount histc histogram "
      "_histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors "
      "segment_reduce hash_tensor "
      "_sparse_sum _sparse_csr_sum _sparse_csr_prod _foreach_max");
  add(2,
      "aminmax _aminmax norm native_norm linalg_vector_norm linalg__powsum _foreach_norm "
      "_foreach_powsum");
  add(3, "dist");
  add(4, "var std var_mean std_mean logsumexp logcumsumexp _logcumsumexp");
  rules.add("_segment_reduce_backward", {per_result_element});
  rules.add(Family::indexing, "nonzero nonzero_static", {per_operand_element, "0"});
  rules.add(Family::random, "multinomial", {per_operand_element, "0"});
  rules.add(Family::sort,
            "topk kthvalue median nanmedian unique_consecutive unique_dim_consecutive",
            {per_operand_element, "0"});
  rules.add("trace", {trace, "self"});
  // These two compare their operands element by element, and return one boolean.
  rules.add("equal", {per_operand_element, "self"});
  rules.add("allclose", {per_operand_element, "self", 5});

  rules.add(Family::sort, "sort mode unique_dim _unique _unique2", {sort, "self dim?"});
  rules.add(Family::sort, "searchsorted bucketize", {sorted_search, "sorted_sequence|boundaries"});
  rules.add(Family::sort, "isin", {membership, "1"});

  // Subtract, raise to the power, add; and the same again with the chain rule.
  rules.add("_cdist_forward _pdist_forward", {pairwise_distance, "x1|self", 3});
  rules.add("_cdist_backward _pdist_backward", {pairwise_distance, "x1|self cdist|pdist", 5});
}

}  // namespace flopsx::cost

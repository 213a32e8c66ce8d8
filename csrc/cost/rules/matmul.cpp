// Matrix and vector products: dense, sparse, grouped, scaled and quantized.
#include <algorithm>

#include "cost/rule.h"

namespace flopsx::cost {
namespace {

// Every element of `a` is multiplied once for each column of `b`. Of a sparse operand, only the
// stored values count.
Count product_macs(const Operand& a, const Operand& b) {
  if (a.is_nested()) {
    Count macs = 0;
    for (std::uint64_t index = 0; index < a.parts; ++index) {
      macs += Count{a.part(index).numel} * (b.is_nested() ? b.part(index) : b).size(-1);
    }
    return macs;
  }
  if (a.is_sparse() && b.is_sparse()) throw Uncountable("the cost depends on the sparsity pattern");
  if (b.is_sparse()) return b.numel * a.size(-2);
  return Count{a.numel} * (a.two_per_byte ? 2 : 1) * (b.rank < 2 ? 1 : b.size(-1));
}

// Operands: a, b, addend, beta. The factor is the fused FLOPs per result element.
void matmul(const Call& call, Cost& cost) {
  cost.macs = product_macs(call[0], call[1]);
  const bool scaled_away = call[3].kind != Operand::Kind::none && !call[3].is_set();
  const bool adds = call[2].is_tensor() && !scaled_away;
  cost.other_flops = Count{call.result().numel} * (adds + call.factor);
}

void outer_product(const Call& call, Cost& cost) {
  cost.macs = Count{call[0].numel} * call[1].numel;
  cost.other_flops = call[2].is_set() ? cost.macs : 0;
}

void list_of_products(const Call& call, Cost& cost) {
  for (std::size_t index = 0; index < call[0].list().size(); ++index) {
    cost.macs += product_macs(call[0].item(index), call[1].item(index));
  }
}

void sum_of_two_products(const Call& call, Cost& cost) {
  cost.macs = product_macs(call[0], call[1]) + product_macs(call[2], call[3]);
  cost.other_flops = call.result().numel;
}

// How much of the dimension that the groups divide is in use, and by how many groups.
struct Occupancy {
  Count length = 0;
  Count groups = 0;
};

// Each offset is where a group ends. What lies beyond the last is padding.
Occupancy occupancy_of(Sizes offsets, Count length) {
  Occupancy used;
  for (const std::int64_t offset : offsets) {
    const Count end = std::min<Count>(std::max<std::int64_t>(offset, 0), length);
    if (end > used.length) used = {end, used.groups + 1};
  }
  return used;
}

// Operands: a, b, bias, offsets, the scales of a and of b. The groups divide the rows of a if b has
// a matrix for each group, the columns of b if a has, and the inner dimension if neither has.
void grouped_matmul(const Call& call, Cost& cost) {
  const Operand &a = call[0], &b = call[1], &result = call.result();
  const Count inner = a.size(-1) * (a.two_per_byte ? 2 : 1);
  cost.macs = (a.rank == 3 && b.rank == 3 ? a.size(0) : 1) * a.size(-2) * inner * b.size(-1);
  cost.other_flops = Count{result.numel} * (call[2].is_tensor() + call.factor);
  if (!call[3].is_tensor() || (a.rank == 3 && b.rank == 3)) return;

  const Count length = b.rank == 3 ? a.size(0) : a.rank == 3 ? b.size(1) : inner;
  const Count groups = call[3].numel;
  const Occupancy used = call.lengths ? occupancy_of((*call.lengths)[0], length)
                                      : Occupancy{length, std::min(groups, length)};
  cost.lacks_lengths = cost.upper_bound = !call.lengths;
  const auto in_use = [&](Count whole) { return length ? whole * used.length / length : 0; };
  cost.macs = in_use(cost.macs);
  if (a.rank == 2 && b.rank == 2) {
    // This is the gradient of the experts' weights, and an idle expert's zeros are written too.
    return subtract_unused(cost, Count{a.bytes} + b.bytes, used.length, length);
  }
  const Count left = Count{a.bytes} + call[4].bytes, right = Count{b.bytes} + call[5].bytes;
  subtract_unused(cost, (a.rank == 2 ? left : right) + result.bytes, used.length, length);
  subtract_unused(cost, (a.rank == 2 ? right : left) + call[2].bytes, used.groups, groups);
  cost.other_flops = in_use(cost.other_flops);
}

// Operands: input, weight, bias. The weight may be packed in any way: its shape is not used.
void linear(const Call& call, Cost& cost) {
  cost.macs = call.result().numel * call[0].size(-1);
  cost.other_flops = Count{call.result().numel} * (call[2].is_tensor() + call.factor);
  if (call[1].packed_width) {
    cost.bytes += call[0].size(-1) * call.result().size(-1) * call[1].packed_width;
  }
}

// The weight's tensor only holds a pointer to a packed matrix, with elements of kWidth bytes.
template <unsigned kWidth>
void linear_by_pointer(const Call& call, Cost& cost) {
  linear(call, cost);
  cost.bytes += call[0].size(-1) * call.result().size(-1) * kWidth;
}

// Operands: grad_output, input, weight. Results: the gradients of input, weight and bias.
void linear_backward(const Call& call, Cost& cost) {
  const unsigned gradients = call.result(0).is_tensor() + call.result(1).is_tensor();
  cost.macs = gradients * (call[0].numel * call[1].size(-1));
  cost.other_flops = call.result(2).is_tensor() ? call[0].numel : 0;
}

void linear_input_gradient(const Call& call, Cost& cost) {
  cost.macs = call.result().numel * call[0].size(-1);
}

void linear_weight_gradient(const Call& call, Cost& cost) {
  cost.macs = call[0].numel * call[1].size(-1);
  cost.other_flops = call[2].is_set() ? call[0].numel : 0;
}

// Operands: the dense right-hand side, the 2:4 sparse left-hand side, bias. Counted as the dense
// product that it replaces.
void semi_structured_matmul(const Call& call, Cost& cost) {
  cost.macs = call.result().numel * call[0].size(-2);
  cost.other_flops = call[2].is_tensor() ? call.result().numel : 0;
}

// Only the stored values of the result are computed.
void sampled_matmul(const Call& call, Cost& cost) {
  cost.macs = call.result().numel * call[0].size(-1);
  cost.other_flops = call[2].is_set() ? call.result().numel : 0;
}

void sparse_reduce_backward(const Call& call, Cost& cost) {
  const unsigned gradients = call.result(0).is_tensor() + call.result(1).is_tensor();
  cost.macs = gradients * product_macs(call[0], call[1]);
}

void linear_combination(const Call& call, Cost& cost) {
  cost.macs = call[0].numel * call[1].size(0);
}

Rule grouped(unsigned fused_steps) {
  return {grouped_matmul, "self mat2 bias offs scale_a? scale_b?", fused_steps, 2, {}, "offs"};
}

void add_quantized_rules(Rules& rules) {
  // A factor of 1 is the FLOP that scales each result element.
  rules.add("_int_mm", contraction(matmul, "0 1"));
  rules.add("quantized::matmul", contraction(linear, "0 1", 1));
  rules.add("_scaled_mm _scaled_mm_v2", contraction(matmul, "self mat2 bias", 1));
  rules.add("_scaled_grouped_mm _scaled_grouped_mm_v2", grouped(1));
  rules.add(
      "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu "
      "_weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit _mixed_dtypes_linear "
      "quantized::int4mm_packed_weight_cpu quantized::linear quantized::linear_relu "
      "quantized::linear_leaky_relu quantized::linear_tanh quantized::linear_dynamic "
      "quantized::linear_relu_dynamic quantized::linear_dynamic_fp16 "
      "quantized::linear_relu_dynamic_fp16 quantized::linear_dynamic_fp16_unpacked_weight "
      "_quantized::linear _quantized::linear_dynamic "
      "sparse::qlinear sparse::qlinear_relu sparse::qlinear_dynamic sparse::qlinear_relu_dynamic "
      "onednn::linear_dynamic_fp16 onednn::linear_relu_dynamic_fp16",
      contraction(linear, "0 1 bias|B?", 1));
  rules.add(
      "quantized::linear_with_input_q_dq_qweight_dq_output_fp32 "
      "quantized::linear_with_input_q_dq_qweight_dq_relu_output_fp32 onednn::qlinear_pointwise "
      "_quantized::wrapped_quantized_linear",
      contraction(linear, "0 3 bias|B?", 1));
  rules.add("_wrapped_quantized_linear_prepacked _quantized::_wrapped_quantized_linear_prepacked",
            {linear_by_pointer<1>, "0 3", 1, 1, "3"});
  rules.add(
      "fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation "
      "_quantized::wrapped_fbgemm_linear_fp16_weight",
      {linear_by_pointer<2>, "0 1 bias|B?", 1, 1, "1"});
  rules.add("fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation",
            {linear, "input weight bias", 1, 2, "packed"});
}

}  // namespace

void add_matmul_rules(Rules& rules) {
  rules.add(
      "mm bmm mv dot vdot hspmm _sparse_mm_reduce_impl _sparse_sparse_matmul "
      "symm_mem::_async_input_mm",
      contraction(matmul, "0 1"));
  rules.add("addmm addmv addbmm baddbmm _sparse_addmm sspaddmm", contraction(matmul, "1 2 0 beta"));
  rules.add("_addmm_activation _scaled_addmm", contraction(matmul, "1 2 0 beta", 1));
  rules.add("addr", contraction(outer_product, "vec1 vec2 beta"));
  rules.add("_foreach_mm", contraction(list_of_products, "0 1"));
  rules.add("inductor::_mm_plus_mm", {sum_of_two_products, "a b c d", 0, 4, "out"});
  rules.add("inductor::quack_symmetric_mm", {linear, "x", 0, 1});  // x @ x.T, counted as dense
  rules.add("_grouped_mm", grouped(0));
  rules.add("_compute_linear_combination", contraction(linear_combination, "input coefficients"));

  rules.add("mkldnn_linear _sparse_semi_structured_linear", contraction(linear, "0 1 bias"));
  rules.add("mkldnn::_linear_pointwise", contraction(linear, "X W B"));
  rules.add("mkl::_mkl_linear", {linear, "X ORI_W B", 0, 2, "MKL_W"});
  rules.add("mkldnn_linear_backward", contraction(linear_backward, "grad_output self weight"));
  rules.add("mkldnn_linear_backward_input",
            contraction(linear_input_gradient, "grad_output weight"));
  rules.add("mkldnn_linear_backward_weights",
            contraction(linear_weight_gradient, "grad_output input bias_defined"));

  rules.add("_cslt_sparse_mm", contraction(semi_structured_matmul, "dense_B compressed_A bias"));
  rules.add("_sparse_semi_structured_mm _sparse_semi_structured_addmm",
            contraction(semi_structured_matmul, "mat2 mat1 input?"));
  rules.add("sparse_sampled_addmm", contraction(sampled_matmul, "mat1 mat2 beta"));
  rules.add("_sparse_mm_reduce_impl_backward", contraction(sparse_reduce_backward, "self weight"));
  add_quantized_rules(rules);

  // These call the ops above, which are counted instead.
  rules.add("linear matmul linear_backward matmul_backward _trilinear _euclidean_dist", {});
}

}  // namespace flopsx::cost

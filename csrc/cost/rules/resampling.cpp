// Pooling, interpolation and grid sampling. Backward costs what forward does, except for a
// maximum, whose gradient goes to one input.
#include <algorithm>
#include <numeric>
#include <string>

#include "cost/rule.h"

namespace flopsx::cost {
namespace {

// Forward rules name the input first. Backward rules name the output's gradient second, and the
// result then stands for the input.
struct Sides {
  explicit Sides(const Call& call)
      : backward(call[1].is_tensor()),
        input(backward ? call.result() : call[0]),
        output(backward ? call[1] : call.result()) {}

  const bool backward;
  const Operand& input;
  const Operand& output;
};

// The third operand is the window's size. The factor is the number of pooled dimensions.
void pool(const Call& call, Cost& cost) {
  const Operand& kernel = call[2];
  Count window = 1;
  for (unsigned dim = 0; dim < call.factor; ++dim) {
    window *= kernel.item(kernel.rank == 1 ? 0 : dim).count();
  }
  cost.other_flops = Sides(call).output.numel * window;
}

// Along each dimension the windows cover the input, and overlap by one where an edge is fractional.
void adaptive_pool(const Call& call, Cost& cost) {
  const Sides sides(call);
  Count covered = sides.output.numel == 0 ? 0 : sides.input.leading(call.factor);
  for (int dim = -static_cast<int>(call.factor); dim < 0; ++dim) {
    const auto in = static_cast<std::uint64_t>(sides.input.size(dim));
    const auto out = static_cast<std::uint64_t>(sides.output.size(dim));
    covered *= in + out - std::gcd(in, out);
  }
  cost.other_flops = covered;
}

// A product and a sum for each input that an output draws on; the factor is how many those are.
void interpolate(const Call& call, Cost& cost) {
  cost.other_flops = Count{Sides(call).output.numel} * 2 * call.factor;
}

// An anti-aliasing filter widens as the image shrinks, so the cost follows the larger of the input
// and the output.
void interpolate_antialiased(const Call& call, Cost& cost) {
  const Sides sides(call);
  Count positions = sides.output.leading(2);
  for (const int dim : {-2, -1})
    positions *= std::max(sides.input.size(dim), sides.output.size(dim));
  cost.other_flops = positions * 2 * call.factor;
}

// The third operand is the mode: linear, nearest or cubic. Backward has two gradients to give.
void grid_sample(const Call& call, Cost& cost) {
  const Sides sides(call);
  const Count mode = call[2].is_set() ? call[2].count() : 0;
  const unsigned linear_taps = call[0].rank == 5 ? 8 : 4;
  const unsigned taps = mode == 0 ? linear_taps : mode == 1 ? 0 : linear_taps * linear_taps;
  cost.other_flops = Count{sides.output.numel} * 2 * taps * (sides.backward ? 2 : 1);
}

// One small matrix for each point of the grid, which is the result or the first argument.
void affine_grid(const Call& call, Cost& cost) {
  const Operand& grid = call[0].rank > 3 ? call[0] : call.result();
  cost.macs = grid.numel * (grid.size(-1) + 1);
}

}  // namespace

void add_resampling_rules(Rules& rules) {
  constexpr auto sides = "self|input? grad_output|grad_out? kernel_size|interpolation_mode?";
  const auto add = [&](std::string_view ops, Formula formula, unsigned factor) {
    rules.add(ops, {formula, sides, factor});
  };
  const auto add_with_backward = [&](std::string_view ops, Formula formula, unsigned factor) {
    add(ops, formula, factor);
    for (const auto op : split(ops)) {
      rules.add(std::string(op) + "_backward", {formula, sides, factor, 0, "self"});
    }
  };

  add("avg_pool1d quantized_max_pool1d", pool, 1);
  add("max_pool2d_with_indices fractional_max_pool2d mkldnn_max_pool2d quantized_max_pool2d", pool,
      2);
  add("max_pool3d_with_indices fractional_max_pool3d mkldnn_max_pool3d quantized_max_pool3d", pool,
      3);
  rules.add("quantized::max_pool1d", {pool, "qx none? kernel_size", 1});
  rules.add("quantized::max_pool2d", {pool, "qx none? kernel_size", 2});
  add_with_backward("avg_pool2d", pool, 2);
  add_with_backward("avg_pool3d", pool, 3);
  add("adaptive_avg_pool1d", adaptive_pool, 1);
  add("adaptive_avg_pool2d adaptive_max_pool2d _upsample_inter_area2d", adaptive_pool, 2);
  add("adaptive_max_pool3d", adaptive_pool, 3);
  add_with_backward("_adaptive_avg_pool2d mkldnn_adaptive_avg_pool2d", adaptive_pool, 2);
  add_with_backward("_adaptive_avg_pool3d adaptive_avg_pool3d", adaptive_pool, 3);

  add_with_backward("upsample_linear1d", interpolate, 2);
  add_with_backward("upsample_bilinear2d", interpolate, 4);
  add_with_backward("upsample_trilinear3d", interpolate, 8);
  add_with_backward("upsample_bicubic2d", interpolate, 16);
  add_with_backward("_upsample_bilinear2d_aa", interpolate_antialiased, 4);
  add_with_backward("_upsample_bicubic2d_aa", interpolate_antialiased, 16);
  add_with_backward("_upsample_lanczos2d_aa", interpolate_antialiased, 36);
  add("grid_sampler_2d grid_sampler_3d _grid_sampler_2d_cpu_fallback cudnn_grid_sampler "
      "grid_sampler_2d_backward grid_sampler_3d_backward _grid_sampler_2d_cpu_fallback_backward "
      "cudnn_grid_sampler_backward",
      grid_sample, 0);
  rules.add(
      "affine_grid_generator cudnn_affine_grid_generator cudnn_affine_grid_generator_backward",
      {affine_grid, "0", 0, 1});

  // Forward only copies input elements. Backward adds each output gradient to its input's gradient.
  for (const auto op :
       split("upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
             "_upsample_nearest_exact2d _upsample_nearest_exact3d reflection_pad1d "
             "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
             "replication_pad3d")) {
    rules.add(op, {bytes_only});
    rules.add(std::string(op) + "_backward", {per_operand_element, "0", 1, 0, "self"});
  }
  rules.add(
      "max_pool2d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
      "adaptive_max_pool2d_backward adaptive_max_pool3d_backward fractional_max_pool2d_backward "
      "fractional_max_pool3d_backward mkldnn_max_pool2d_backward mkldnn_max_pool3d_backward "
      "col2im unfold_backward",
      {per_operand_element, "0"});
}

}  // namespace flopsx::cost

// Runs attention on the meta device as a GPU's fused kernel, so that its bytes and saved tensors
// are a GPU's. To the program the result is that of torch's unfused path: it has the same strides,
// has every derivative, and neither it nor the inputs are protected from updates in place.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace flopsx {

// The arguments of scaled_dot_product_attention.
struct Attention {
  const at::Tensor &query, &key, &value;
  const std::optional<at::Tensor>& mask;
  double dropout;
  bool causal;
  std::optional<double> scale;
  bool grouped;

  bool has_mask() const { return mask && mask->defined(); }
  at::Tensor as_torch_does() const;
};

// Whether a meta tensor is not a subclass or a vmap or grad wrapper, and has no forward-mode
// tangent, which the fused kernels refuse.
bool is_plain_meta(const at::Tensor& tensor);

// Undefined if a GPU would not fuse the call.
at::Tensor fused_on_meta(const Attention& call);

// A GPU's kernel lays its output out so that joining the heads needs no copy. If cloning `tensor`
// is that copy, of this thread's last fused output, this returns the clone without making one.
// Otherwise the result is undefined.
at::Tensor heads_joined_without_copy(const at::Tensor& tensor,
                                     std::optional<at::MemoryFormat> format);

}  // namespace flopsx

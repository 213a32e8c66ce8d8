// Detects matrix multiplications by a child module's weight, in a module that does not call the
// child.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "recording/recording.h"
#include "torch/backward/nodes.h"

namespace flopsx {

using Tensors = std::span<const at::Tensor* const>;

// What an op does with a weight among its operands.
struct WeightUse {
  bool only_copies = false;
  // For a matrix multiplication: the position of its left operand, which the right one follows.
  std::optional<std::size_t> left;
};

// The descendant of the frame's module whose weight an op multiplies by, or else kNoSite. In a
// custom autograd Function, that includes a copy of the weight and the product for its gradient.
SiteNumber child_with_weight(Recording& recording, const Frame& frame, Tensors operands,
                             WeightUse use);

// Whether a backward node is a custom Function's, in a module that has children's
// weights.
bool may_use_child_weights(const Recording& recording, const Node& node, ScopeId scope);

// For a node whose forward pass was not observed: the scope of the module whose weight it computes
// a gradient for.
std::optional<ScopeId> scope_of_unobserved_node(Recording& recording, const Node& node);

// Whether autograd has made a node for an op with these operands.
bool makes_node(Tensors operands);

}  // namespace flopsx

// Detects matrix multiplications by a child module's weight, in a module that does not call the
// child.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "recording/recording.h"

namespace flopsx {

using Tensors = std::span<const at::Tensor* const>;

// The descendant of `scope`'s module that owns one of these operands, or else kNoSite.
SiteNumber child_with_weight(const Recording& recording, ScopeId scope, Tensors operands);

// Whether autograd has made a node for an op with these operands.
bool makes_node(Tensors operands);

}  // namespace flopsx

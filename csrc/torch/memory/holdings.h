// Tells a ledger which blocks are parameters, buffers, gradients and optimizer state.
#pragma once

#include <c10/core/TensorImpl.h>

#include "torch/memory/following.h"

namespace flopsx::memory {

// Assigns a tensor to `holder`. Returns the tensor's holder, which differs if the tensor is tied.
Holder hold(Ledger& ledger, c10::TensorImpl& tensor, Holder holder, Use use);

// Like hold(), for a parameter and its gradient.
Holder hold_parameter(Ledger& ledger, c10::TensorImpl& parameter, Holder holder);

// Counts a tensor whose allocation may not have been seen. It `is_new` if it has just arrived from
// another process.
void note_use(Follower& follower, c10::TensorImpl& tensor, bool is_new);

// Assigns a leaf's new gradient to the leaf's holder, if the leaf is a known parameter.
void note_gradient_of(c10::TensorImpl* leaf);

}  // namespace flopsx::memory

// Wraps scaled_dot_product_attention, which chooses its implementation above the taps.
//
// On the meta device torch always chooses the float32 math path, so during a profile the wrapper
// runs the fused kernel that a GPU would: see meta_attention.h. On other devices it only counts
// calls whose mask did not reach a fused op.
#pragma once

#include <ATen/core/dispatch/RegistrationHandleRAII.h>

#include <optional>

#include "cost/rule.h"
#include "recording/recording.h"

namespace flopsx {

// Installs the wrapper. Returns nothing if the op has other arguments in this torch, or another
// library has replaced its implementation.
std::optional<c10::RegistrationHandleRAII> wrap_attention_entry();

// Call this for each fused attention op that ran with a mask.
void note_mask(Recording& recording, cost::Mask mask);

}  // namespace flopsx

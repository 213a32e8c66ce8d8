// The functions that taps register: typed for the ops that models run most, boxed for the rest.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>

#include <optional>

#include "torch/taps/tap.h"

namespace flopsx {

c10::KernelFunction boxed_tap(const Tap& tap);
std::optional<c10::KernelFunction> typed_tap(const Tap& tap);

}  // namespace flopsx

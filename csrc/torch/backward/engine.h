// The points in a backward pass that no op shows: its end, the unpacking of a saved tensor, and the
// arrival of a gradient.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/operator_name.h>

#include <optional>

#include "torch/scopes/scopes.h"

namespace flopsx {

// Overrides two virtual methods of autograd's engine, or restores them.
void watch_engine(bool on);

// The backward passes that have been started under any profile, in observed steps or not.
std::uint64_t engine_calls_so_far();

// Whether a backward pass with `create_graph` is running on any thread.
bool is_creating_graph();

// Opens a frame for code that the running node calls, such as a custom function's backward. Returns
// 0 outside an observed backward pass.
Token enter_node_code();

// The tap for an op that does no work, but by which autograd stores a new gradient.
std::optional<c10::KernelFunction> gradient_tap(const c10::OperatorName& name);

}  // namespace flopsx

// Follows autograd's nodes, through a RecordFunction callback or else from the taps.
#pragma once

#include "recording/scope_stack.h"
#include "torch/thread/state.h"

namespace flopsx {

void observe_backward(bool on);

// The backward pass that is running on this thread, or kNoTask.
int current_backward_task();

// The address of the tensor whose gradient this thread is accumulating, or 0.
std::uintptr_t accumulating_leaf();

// For a top frame that `follows_nodes`: the first returns the running node's scope, and the second
// moves the frame there.
ScopeId scope_of_current_node(ThreadState& state);
void follow_current_node(ThreadState& state);

// If this pass began while another had the callback suspended, restores the callback and records
// the gradients whose nodes may have been missed.
void notice_pass(ThreadState& state, int task);

// The frame for work that the engine does around a node: summing a bias gradient, accumulating
// gradients, running hooks.
Frame frame_between_nodes(ThreadState& state, int task);

}  // namespace flopsx

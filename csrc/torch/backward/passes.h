// Follows a backward pass from node to node.
//
// Autograd spends 3% of a dispatch-bound step on any callback for its nodes, even an empty one. So
// a thread has one frame for the whole pass, and whatever sees work there (a tap, a custom
// function, an unpack hook) first moves that frame to the running node's scope. The time until the
// next such move stays with that node, unless the graph shows that a hook or a C++ function of
// another node ran in it.
#pragma once

#include "torch/backward/nodes.h"
#include "torch/thread/facts.h"
#include "torch/thread/state.h"

namespace flopsx {

// Like current_backward_task(), but a forward pass need not ask torch's thread-local state.
inline int task_of(const ThreadState& state) {
  const bool is_forward =
      state.thread_recording->stack.top().task == kNoTask && !state.engine_calls;
  return is_forward ? kNoTask : current_backward_task();
}

[[gnu::noinline]] void change_pass(ThreadState& state, int task);
[[gnu::noinline]] void change_node(ThreadState& state, Node* node);

// Makes the top frame describe what this thread is doing in `task`, which may be kNoTask.
inline void follow_backward(ThreadState& state, int task) {
  const Frame& top = state.thread_recording->stack.top();
  if (top.task != task) {
    if (task != kNoTask || top.is_pass) change_pass(state, task);
  } else if (top.follows_nodes) {
    if (Node* node = current_node(); node != top.node) change_node(state, node);
    if (!top.forward_under_grad) [[unlikely]] {
      state.first_unplaced_node = next_node_number();
    }
  }
}

// The place that follow_backward() would move to. It changes no frame, so an allocator may ask.
Place place_in_backward(ThreadState& state, int task);

// Closes the top frame if it is that of a pass which is over, or which another thread has ended.
void close_stale_pass(ThreadState& state);

}  // namespace flopsx

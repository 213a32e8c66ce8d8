// Finds the scope whose forward pass made an autograd node.
#pragma once

#include "torch/backward/nodes.h"
#include "torch/thread/state.h"

namespace flopsx {

// Notes that the nodes which this thread makes from now on are observed.
void note_start_of_observing();

// Leaves the recording of the thread that made the node in `state.forward_thread`.
ScopeId origin_of(ThreadState& state, const Node& node);

// Where the work of the running node belongs. The accumulation of a gradient belongs to the node
// that fed it.
struct Source {
  ScopeId scope = kOutside;
  const Node* node = nullptr;  // the running node or its feeder, if that has a sequence number
  bool has_child_weights = false;
};
Source source_of(ThreadState& state, const Node* running, int task);

}  // namespace flopsx

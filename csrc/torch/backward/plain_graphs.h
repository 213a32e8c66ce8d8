// Inspects the autograd graph of the running backward pass.
#pragma once

#include "torch/thread/state.h"

namespace torch::autograd {
struct Node;
}

namespace flopsx {

bool is_derivative_of_an_op(const torch::autograd::Node& node);

// Whether all of the graph is going to run on this thread, and its nodes are torch's own, have no
// hooks and are numbered from `first_observed` on. All the work of such a pass is then done by ops,
// which the taps see.
bool is_graph_plain(std::uint64_t first_observed);

// Notes a gradient for each leaf of the graph, if all of it is going to run.
void note_all_leaves(ThreadState& state);

// The last node to hand a gradient to the leaf that is being accumulated, in backward pass `task`.
struct Feeder {
  const void* leaf;
  std::uint64_t sequence;
  std::uint64_t thread;
};
const Feeder* last_feeder(const void* leaf, int task);

}  // namespace flopsx

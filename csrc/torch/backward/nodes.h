// Reads the graph of the backward pass that is running on this thread. Nothing here changes it.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>

namespace c10 {
struct TensorImpl;
}
namespace torch::autograd {
struct Node;
}

namespace flopsx {

using torch::autograd::Node;

// AccumulateGrad has this sequence number, so that it runs right after the node that feeds it.
inline constexpr std::uint64_t kUnnumbered = ~std::uint64_t{0};

// The backward pass that is running on this thread, or kNoTask.
int current_backward_task();

// The node whose hooks or derivative this thread is running, or null. It lives as long as the pass.
Node* current_node();

// The tensor whose gradient the node accumulates, or null for any other node.
c10::TensorImpl* leaf_of(const Node* node);

bool is_derivative_of_an_op(const Node& node);
bool is_cpp_function(const Node& node);
bool has_hooks_before(Node& node);
bool has_hooks_after(Node& node);

// Whether the engine will run a node after this one on another device's thread.
bool leads_to_another_device(Node& node);

// The last few nodes with a sequence number in one backward pass, the latest first.
class RecentNodes {
 public:
  void add(const Node* node, int task) {
    if (std::exchange(task_, task) != task) nodes_ = {};
    nodes_ = {node, nodes_[0], nodes_[1], nodes_[2]};
  }
  std::array<const Node*, 4> in(int task) const {
    return task == task_ ? nodes_ : decltype(nodes_){};
  }

 private:
  std::array<const Node*, 4> nodes_{};
  int task_ = -1;
};

// The last node to hand a gradient to `leaf`, in backward pass `task`.
const Node* feeder_of(const Node& leaf, const RecentNodes& recent, int task);

// The nodes of backward pass `task` that may run the user's code without passing a tap: custom
// functions in C++, and nodes with hooks. They are in the order in which they run.
std::span<Node* const> nodes_with_foreign_code(int task);

}  // namespace flopsx

#include "torch/backward/nodes.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "core/pool.h"
#include "recording/scope_stack.h"

namespace flopsx {
namespace {

// Compares the mangled name of the node's class.
bool has_class(const Node& node, std::string_view prefix) {
  return std::string_view(typeid(node).name()).starts_with(prefix);
}

template <class Visit>
void for_each_node(Visit visit) {
  const auto& chosen = *torch::autograd::get_current_graph_task_exec_info();
  for (Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    const auto found = chosen.find(node);
    if (chosen.empty() || (found != chosen.end() && found->second.should_execute())) visit(*node);
  }
}

// A list about one backward pass, which is made when the pass first needs it.
template <class Item>
struct Listing {
  bool is_outdated(int new_task) {
    if (std::exchange(task, new_task) == new_task) return false;
    items.clear();
    return true;
  }

  Pool pool;
  std::pmr::vector<Item> items{&pool};
  int task = kNoTask;
};

[[gnu::noinline]] const Node* search_for_feeder(const Node& leaf, int task) {
  struct Edge {
    const Node *leaf, *feeder;
  };
  thread_local Listing<Edge> edges;
  if (edges.is_outdated(task)) {
    for_each_node([](const Node& node) {
      for (const auto& edge : node.next_edges()) {
        if (leaf_of(edge.function.get())) edges.items.push_back({edge.function.get(), &node});
      }
    });
    // The engine runs nodes from the highest number down.
    std::ranges::sort(edges.items, {}, [](const Edge& each) {
      return std::pair(each.leaf, each.feeder->sequence_nr());
    });
  }
  const auto found = std::ranges::lower_bound(edges.items, &leaf, {}, &Edge::leaf);
  return found != edges.items.end() && found->leaf == &leaf ? found->feeder : nullptr;
}

}  // namespace

[[gnu::hot]] int current_backward_task() { return torch::autograd::get_current_graph_task_id(); }

[[gnu::hot]] Node* current_node() { return torch::autograd::get_current_node().get(); }

c10::TensorImpl* leaf_of(const Node* node) {
  using torch::autograd::AccumulateGrad;
  // Tests the sequence number first, since comparing two different types compares their names.
  if (!node || node->sequence_nr() != kUnnumbered || typeid(*node) != typeid(AccumulateGrad)) {
    return nullptr;
  }
  return static_cast<const AccumulateGrad*>(node)->variable.unsafeGetTensorImpl();
}

bool is_derivative_of_an_op(const Node& node) {
  return has_class(node, "N5torch8autograd9generated");
}

bool is_cpp_function(const Node& node) {
  return !has_class(node, "N5torch8autograd") || has_class(node, "N5torch8autograd7CppNode");
}

bool has_hooks_before(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty();
}

bool has_hooks_after(Node& node) {
  // DDP has a hook on the node of each leaf, and that one only runs ops.
  return leaf_of(&node) ? node.tensor_post_acc_grad_hooks() != nullptr : !node.post_hooks().empty();
}

bool leads_to_another_device(Node& node) {
  return std::ranges::any_of(node.next_edges(), [own = node.device()](const auto& edge) {
    return edge.function && edge.function->device() != own;
  });
}

const Node* feeder_of(const Node& leaf, const RecentNodes& recent, int task) {
  // A weight's gradient usually comes from a recent node with an op, perhaps through a transpose.
  for (const Node* node : recent.in(task)) {
    if (!node) break;
    for (const auto& edge : node->next_edges()) {
      const Node* next = edge.function.get();
      if (next == &leaf) return node;
      if (next && next->num_outputs() == 1 && next->next_edge(0).function.get() == &leaf)
        return next;
    }
  }
  return search_for_feeder(leaf, task);
}

[[gnu::noinline]] std::span<Node* const> nodes_with_foreign_code(int task) {
  thread_local Listing<Node*> nodes;
  if (nodes.is_outdated(task)) {
    for_each_node([](Node& node) {
      if (node.sequence_nr() == kUnnumbered) return;
      if (has_hooks_before(node) || has_hooks_after(node) || is_cpp_function(node)) {
        nodes.items.push_back(&node);
      }
    });
    std::ranges::sort(nodes.items, std::greater{}, [](Node* each) { return each->sequence_nr(); });
  }
  return nodes.items;
}

}  // namespace flopsx

#include "torch/backward/plain_graphs.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "torch/memory/holdings.h"

namespace flopsx {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::Node;

constexpr int kNodesAhead = 8;

const std::unordered_set<Node*>* whole_graph() {
  const auto* chosen = torch::autograd::get_current_graph_task_exec_info();
  return chosen && chosen->empty() ? torch::autograd::get_current_graph_task_nodes_in_graph()
                                   : nullptr;
}

// Tests the sequence number first, since comparing two different types compares their names.
const AccumulateGrad* as_leaf(const Node& node) {
  const bool is_leaf =
      node.sequence_nr() == ~std::uint64_t{0} && typeid(node) == typeid(AccumulateGrad);
  return is_leaf ? static_cast<const AccumulateGrad*>(&node) : nullptr;
}

bool is_plain(Node* node) {
  if (!node->pre_hooks().empty() || !node->post_hooks().empty() ||
      !node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty()) {
    return false;
  }
  if (const AccumulateGrad* leaf = as_leaf(*node)) {
    // An accelerator's nodes run on other threads, even if no tap saw its forward pass.
    const c10::DispatchKeySet keys = leaf->variable.key_set();
    const bool stays_here = keys.has_backend(c10::BackendComponent::CPUBit) ||
                            keys.has_backend(c10::BackendComponent::MetaBit);
    return stays_here && !node->tensor_post_acc_grad_hooks();
  }
  return is_derivative_of_an_op(*node);
}

}  // namespace

bool is_derivative_of_an_op(const Node& node) {
  // The mangled name of the namespace that has the derivatives of torch's ops.
  return std::string_view(typeid(node).name()).starts_with("N5torch8autograd9generated");
}

bool is_graph_plain(std::uint64_t first_observed) {
  const auto* nodes = whole_graph();
  const auto is_observed_and_plain = [&](Node* node) {
    return node->sequence_nr() >= first_observed && is_plain(node);
  };
  // The engine does not list the root of a graph that has only one, which is the running node.
  const auto root = torch::autograd::get_current_node();
  if (!nodes || (root && !is_observed_and_plain(root.get()))) return false;
  // The nodes have left the cache since they were made, so some are fetched ahead.
  auto ahead = std::ranges::next(nodes->begin(), kNodesAhead, nodes->end());
  return std::ranges::all_of(*nodes, [&](Node* node) {
    if (ahead != nodes->end()) {
      const auto* bytes = reinterpret_cast<const char*>(*ahead++);
      for (std::size_t at = 0; at < sizeof(Node); at += 64) __builtin_prefetch(bytes + at);
    }
    return is_observed_and_plain(node);
  });
}

[[gnu::noinline]] const Feeder* last_feeder(const void* leaf, int task) {
  // Most gradients are only stored, which needs no op, so few passes get here.
  thread_local Pool pool;
  thread_local std::pmr::vector<Feeder> feeders(&pool);
  thread_local int listed_task = kNoTask;
  if (std::exchange(listed_task, task) != task) {
    feeders.clear();
    for (const Node* node : *torch::autograd::get_current_graph_task_nodes_in_graph()) {
      for (const auto& edge : node->next_edges()) {
        if (!edge.function || !as_leaf(*edge.function)) continue;
        feeders.push_back({edge.function.get(), node->sequence_nr(), node->thread_id()});
      }
    }
    // The engine runs nodes from the highest number down.
    std::ranges::sort(feeders, {},
                      [](const Feeder& each) { return std::pair(each.leaf, each.sequence); });
  }
  const auto found = std::ranges::lower_bound(feeders, leaf, {}, &Feeder::leaf);
  return found != feeders.end() && found->leaf == leaf ? &*found : nullptr;
}

void note_all_leaves(ThreadState& state) {
  const auto* nodes = whole_graph();
  if (!nodes) return;
  std::vector<at::Tensor> leaves;  // the graph holds them for as long anyway
  for (const Node* node : *nodes) {
    if (const AccumulateGrad* leaf = as_leaf(*node)) {
      if (memory::Follower::is_following()) leaves.push_back(leaf->variable);
      state.recording()->gradients.note_gradient(
          reinterpret_cast<std::uintptr_t>(leaf->variable.unsafeGetTensorImpl()));
    }
  }
  if (leaves.empty()) return;
  torch::autograd::Engine::get_default_engine().queue_callback([leaves = std::move(leaves)] {
    for (const at::Tensor& leaf : leaves) memory::note_gradient_of(leaf.unsafeGetTensorImpl());
  });
}

}  // namespace flopsx

#include "torch/backward/origins.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include "torch/compiled/generated_code.h"
#include "torch/scopes/child_weights.h"
#include "torch/thread/facts.h"

namespace flopsx {
namespace {

// The thread that last switched observation on, and the number of its first node after that.
// Relaxed: the epoch publishes them.
std::atomic<std::uint64_t> observing_thread{0}, first_observed_node{0};

bool was_unobserved(const ThreadState& state, const Node& node) {
  return node.thread_id() == observing_thread.load(std::memory_order_relaxed)
             ? node.sequence_nr() < first_observed_node.load(std::memory_order_relaxed)
             : !state.forward_thread && !state.recording()->has_reused_threads();
}

}  // namespace

void note_start_of_observing() {
  observing_thread = at::RecordFunction::currentThreadId();
  first_observed_node = next_node_number();
}

ScopeId origin_of(ThreadState& state, const Node& node) {
  Recording& recording = *state.recording();
  if (!state.forward_thread || state.forward_thread->thread.load() != node.thread_id())
      [[unlikely]] {
    state.forward_thread = recording.thread_of(node.thread_id());
    state.log_reader = {};
  }
  if (state.forward_thread) {
    const auto scope = state.forward_thread->log.find(node.sequence_nr(), state.log_reader);
    if (scope) return *scope;
  } else if (!recording.has_reused_threads()) {
    return kOutside;
  }
  recording.forgotten_nodes.add(1);
  return kOutside;
}

Source source_of(ThreadState& state, const Node* running, int task) {
  Recording& recording = *state.recording();
  Source source{.node = running};
  const bool accumulates = running && running->sequence_nr() == kUnnumbered;
  if (accumulates) {
    source.node = feeder_of(*running, state.recent, task);
    if (const auto scope = scope_of_compiled_leaf(recording, task, leaf_of(running))) {
      return {*scope, source.node};
    }
  }
  if (!source.node) return source;
  source.scope = origin_of(state, *source.node);
  if (source.scope == kOutside && was_unobserved(state, *source.node)) [[unlikely]] {
    const auto owner = scope_of_unobserved_node(recording, *source.node);
    source.scope = owner.value_or(kOutside);
    source.has_child_weights = !owner && is_derivative_of_an_op(*source.node);
    if (!owner && !accumulates) recording.forgotten_nodes.add(1);
  } else if (recording.weights.has_shapes() && !accumulates) [[unlikely]] {
    source.has_child_weights = may_use_child_weights(recording, *running, source.scope);
  }
  return source;
}

}  // namespace flopsx

#include "torch/backward/passes.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "torch/backward/engine.h"
#include "torch/backward/origins.h"
#include "torch/compiled/generated_code.h"
#include "torch/memory/following.h"
#include "torch/memory/holdings.h"
#include "torch/thread/facts.h"

namespace flopsx {
namespace {

// The engine needs a few microseconds for a node, so a longer time without an op may be a hook's.
constexpr double kLongSilenceSeconds = 100e-6;

// Searching the graph for hooks and C++ functions takes about 50 ns a node. It is done for one pass
// in this many, for a silence that dwarfs that cost, and for every pass once any have been found.
constexpr std::uint32_t kPassesPerSearch = 16;
constexpr double kSilenceForASearch = 1e-3;

Row& account_of(ThreadState& state, ScopeId scope) {
  return state.recording()->table.row({scope, Phase::backward},
                                      state.thread_recording->account_cursor);
}

// The number of the first autograd node that belongs to the frame's new scope.
std::uint64_t first_node_of(const ThreadState& state, const Frame& frame) {
  if (frame.forward_under_grad) return next_node_number();
  return state.thread_recording->log.not_before_last(state.first_unplaced_node);
}

// Autograd also runs the accumulation for a parameter that a compiled graph has detached, and a
// hook may then run ops. So the gradient is looked for when that node is over.
bool may_lack_gradient(const Recording& recording, int task, Node& node) {
  return scope_of_compiled_leaf(recording, task, leaf_of(&node)) &&
         (has_hooks_before(node) || !node.post_hooks().empty()) && !has_hooks_after(node) &&
         !recording.backward.is_split();
}

void note_gradient(ThreadState& state, const c10::TensorImpl* leaf) {
  if (!state.armed()) return;
  state.recording()->gradients.note_gradient(reinterpret_cast<std::uintptr_t>(leaf),
                                             state.thread_recording->gradient_cursor);
}

void end_accumulation(ThreadState& state, const Frame& frame) {
  c10::TensorImpl* leaf = leaf_of(frame.node);
  if (!leaf) return;
  if (may_lack_gradient(*state.recording(), frame.task, *frame.node) && leaf->grad().defined()) {
    note_gradient(state, leaf);
  }
  if (memory::Follower::is_following()) memory::note_gradient_of(leaf);
}

std::span<Node* const> search_graph(BackwardThreads& threads, int task) {
  const auto nodes = nodes_with_foreign_code(task);
  if (!nodes.empty()) threads.has_foreign_code = true;
  return nodes;
}

// Gives the time since the last op to the hooks and C++ functions that ran in it, on the way to
// `next`. If those have different scopes, the time goes to the scope that contains them all.
[[gnu::noinline]] void explain_silence(ThreadState& state, Node* next, const Source& source,
                                       double seconds) {
  const bool is_long = seconds > kLongSilenceSeconds;
  Recording& recording = *state.recording();
  ScopeStack& stack = state.thread_recording->stack;
  const Frame& top = stack.top();
  const Node* recent = state.recent.in(top.task)[0];
  if (!top.node || !recent) return;

  std::optional<ScopeId> suspect;
  const auto add = [&](ScopeId scope) {
    suspect = recording.scopes.common_ancestor(suspect.value_or(scope), scope);
  };
  const bool searches = recording.backward.has_foreign_code || seconds > kSilenceForASearch;
  const auto nodes =
      searches ? search_graph(recording.backward, top.task) : std::span<Node* const>();
  const auto number = [](const Node* each) { return each->sequence_nr(); };
  const std::uint64_t last = source.node ? source.node->sequence_nr() : 0;
  auto at = std::ranges::upper_bound(nodes, recent->sequence_nr(), std::greater{}, number);
  for (; at != nodes.end() && number(*at) >= last; ++at) {
    if (*at != next && (is_long || is_cpp_function(**at))) add(origin_of(state, **at));
  }
  if (is_long && next && has_hooks_before(*next)) add(source.scope);
  if (!suspect) return;
  if (is_cpp_function(*top.node) || (is_long && has_hooks_after(*top.node))) {
    add(state.recent_scope);
  }
  const ScopeId scope = recording.scopes.during(*suspect, top.place.regions);
  stack.give_silence_to(scope, account_of(state, scope));
}

// With several devices, threads take turns, and each is idle while another runs.
[[gnu::noinline]] void take_turn(ThreadState& state, Node* node, Tick now) {
  BackwardThreads& threads = state.recording()->backward;
  ScopeStack& stack = state.thread_recording->stack;
  if (!threads.is_split() && !(node && leads_to_another_device(*node))) return;
  if (!threads.take_turn(state.thread_recording)) stack.skip_idle_time(now);
  if (!stack.top().is_split) stack.split_top(now);
}

// Call it with the top frame still on the node that has ended.
void end_node(ThreadState& state, Node* next, const Source& source, Tick now) {
  Recording& recording = *state.recording();
  ScopeStack& stack = state.thread_recording->stack;
  end_accumulation(state, stack.top());
  const bool has_device = state.thread_recording->capture.knows_device();
  if (has_device) take_turn(state, next, now);
  const double seconds = clock::between(stack.silent_since(), now) * recording.seconds_per_tick;
  // On a device, a C++ function may launch a long kernel in no time.
  if (seconds > kLongSilenceSeconds || (has_device && recording.backward.has_cpp_functions))
      [[unlikely]] {
    explain_silence(state, next, source, seconds);
  }
}

// Runs on the thread that ends the pass. A region that a hook has opened may outlast the pass.
void end_pass(std::uint64_t token) {
  ThreadState& state = ThreadState::current();
  if (!state.thread_recording || !state.thread_recording->stack.find(token)) return;
  ScopeStack& stack = state.thread_recording->stack;
  const Tick now = clock::now();
  if (stack.top().follows_nodes) end_node(state, nullptr, {}, now);
  stack.note_work(now);
  stack.remove(token, next_node_number(), now, [](Frame& frame) { frame.follows_nodes = false; });
}

void search_now_and_then(BackwardThreads& threads, int task) {
  if (threads.has_cpp_functions || threads.passes++ % kPassesPerSearch != 0) return;
  const auto is_cpp = [](const Node* each) { return is_cpp_function(*each); };
  if (std::ranges::any_of(search_graph(threads, task), is_cpp)) threads.has_cpp_functions = true;
}

void begin_pass(ThreadState& state, int task) {
  Recording& recording = *state.recording();
  ThreadRecording& own = *state.thread_recording;
  Node* node = current_node();
  const Source source = source_of(state, node, task);
  const ThreadRecording* forward = source.node ? state.forward_thread : nullptr;

  Frame frame{.token = own.stack.new_token(), .task = task};
  frame.place = {.regions = own.stack.top().place.regions, .phase = Phase::backward};
  frame.is_pass = frame.follows_nodes = true;
  frame.spans_device = !recording.counts_ops;
  // Under create_graph, grad mode is on for all of backward, so it does not indicate recomputation.
  frame.forward_under_grad = !is_creating_graph();
  if (forward && own.stack.empty()) {
    // A worker has no frames of its own: it acts for the thread that made the graph.
    frame.place.regions = forward->open_regions.load(std::memory_order_relaxed);
    if (forward != &own) own.stack.work_for(forward->stack, clock::now());
  }
  if (task > state.newest_task) {
    state.newest_task = task;
    const std::uint64_t steps = recording.optimizer_steps.load();
    own.update.begin(steps);
    if (forward) forward->update.begin(steps), forward->log.settle();
  }
  if (own.capture.knows_device()) recording.backward.join(task, &own);
  search_now_and_then(recording.backward, task);
  frame.place.scope = recording.scopes.during(source.scope, frame.place.regions);
  frame.account = &account_of(state, frame.place.scope);
  own.stack.push(frame, first_node_of(state, frame), clock::now());
  state.first_unplaced_node = next_node_number();
  torch::autograd::Engine::get_default_engine().queue_callback(
      [token = frame.token] { end_pass(token); });
  if (node) change_node(state, node);
}

}  // namespace

void change_pass(ThreadState& state, int task) {
  close_stale_pass(state);
  if (task != kNoTask && task != state.thread_recording->stack.top().task) begin_pass(state, task);
}

[[gnu::hot, gnu::flatten]] void change_node(ThreadState& state, Node* node) {
  Recording& recording = *state.recording();
  ScopeStack& stack = state.thread_recording->stack;
  const Frame& top = stack.top();
  const Source source = source_of(state, node, top.task);
  const Tick now = clock::now();
  end_node(state, node, source, now);

  if (const c10::TensorImpl* leaf = leaf_of(node)) {
    if (!may_lack_gradient(recording, top.task, *node)) note_gradient(state, leaf);
  }
  if (node && source.node == node) state.recent.add(node, top.task);
  state.recent_scope = source.scope;
  stack.begin_node(node, source.has_child_weights, now);
  const ScopeId scope = recording.scopes.during(source.scope, top.place.regions);
  if (scope != top.place.scope) {
    stack.move_top(scope, account_of(state, scope), first_node_of(state, top), now);
  }
}

Place place_in_backward(ThreadState& state, int task) {
  const Frame& top = state.thread_recording->stack.top();
  if (task == kNoTask || (top.task == task && !top.follows_nodes)) return top.place;
  const Node* node = current_node();
  if (top.task == task && node == top.node) return top.place;
  const ScopeId scope = source_of(state, node, task).scope, regions = top.place.regions;
  return {state.recording()->scopes.during(scope, regions), regions, Phase::backward};
}

void close_stale_pass(ThreadState& state) {
  ScopeStack& stack = state.thread_recording->stack;
  if (!stack.top().is_pass) return;
  const Tick now = clock::now();
  stack.abandon_top(now);
  stack.pop(stack.top().token, next_node_number(), now);
}

}  // namespace flopsx

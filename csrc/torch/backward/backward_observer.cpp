#include "torch/backward/backward_observer.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <limits>
#include <mutex>

#include "torch/backward/plain_graphs.h"
#include "torch/compiled/generated_code.h"
#include "torch/memory/holdings.h"
#include "torch/scopes/child_weights.h"
#include "torch/scopes/scopes.h"
#include "torch/thread/facts.h"

namespace flopsx {
namespace {

// AccumulateGrad has this sequence number, so that it runs right after the node that feeds it.
constexpr std::uint64_t kUnnumbered = std::numeric_limits<std::uint64_t>::max();

// Returns the scope whose forward pass made a node. Leaves that thread's recording in
// `state.forward_thread`.
ScopeId origin_of(ThreadState& state, std::uint64_t thread, std::uint64_t sequence) {
  Recording& recording = *state.recording();
  if (!state.forward_thread || state.forward_thread->thread.load() != thread) [[unlikely]] {
    state.forward_thread = recording.thread_of(thread);
    state.log_reader = {};
  }
  if (state.forward_thread) {
    if (const auto scope = state.forward_thread->log.find(sequence, state.log_reader))
      return *scope;
  } else if (!recording.has_reused_threads()) {
    return kOutside;
  }
  recording.forgotten_nodes.add(1);
  return kOutside;
}

// The thread that last switched observation on, and the number of its first node after that.
// Relaxed: the epoch publishes them.
std::atomic<std::uint64_t> observing_thread{0}, first_observed_node{0};

bool was_unobserved(const ThreadState& state, std::uint64_t thread, std::uint64_t sequence) {
  return thread == observing_thread.load(std::memory_order_relaxed)
             ? sequence < first_observed_node.load(std::memory_order_relaxed)
             : !state.forward_thread && !state.recording()->has_reused_threads();
}

Frame node_frame(ThreadState& state, int task, std::uint64_t thread, std::uint64_t sequence) {
  Recording& recording = *state.recording();
  ScopeStack& stack = state.thread_recording->stack;

  // Relaxed: only decides whether the time since this thread's last node was idle.
  if (recording.last_in_backward.load(std::memory_order_relaxed) != state.thread_recording) {
    if (recording.last_in_backward.exchange(state.thread_recording, std::memory_order_relaxed)) {
      recording.has_backward_threads = true;
    }
    stack.skip_idle_time(clock::now());
  }

  Frame frame;
  frame.task = task;
  frame.in_engine = true;
  frame.spans_device = !recording.counts_ops;
  frame.place.phase = Phase::backward;
  frame.place.regions = stack.top().place.regions;
  if (sequence == kUnnumbered) {
    frame.place.scope =
        scope_of_compiled_leaf(recording, task).value_or(stack.trailing_scope(task));
    return frame;
  }
  ScopeId origin = origin_of(state, thread, sequence);
  if (origin == kOutside && was_unobserved(state, thread, sequence)) [[unlikely]] {
    origin = scope_of_unobserved_node(recording, frame);
  }
  if (state.forward_thread) {
    if (!stack.is_in_task(task)) state.forward_thread->log.settle();
    // A worker has no frames of its own: it acts for the thread that made the graph.
    if (stack.empty()) {
      frame.place.regions = state.forward_thread->open_regions.load(std::memory_order_relaxed);
      if (!stack.is_in_task(task) && state.forward_thread != state.thread_recording) {
        stack.work_for(state.forward_thread->stack, clock::now());
      }
    }
  }
  frame.place.scope = recording.scopes.during(origin, frame.place.regions);
  return frame;
}

// Whether a later node of this pass has the current node's scope, and so can close its device span.
[[gnu::noinline]] bool scope_continues(ThreadState& state) {
  const auto node = torch::autograd::get_current_node();
  if (!node || node->sequence_nr() == kUnnumbered) return false;
  const ScopeId origin = origin_of(state, node->thread_id(), node->sequence_nr());
  for (std::size_t index = 0; index < node->num_outputs(); ++index) {
    const auto& next = node->next_edge(index).function;
    if (!next || !node->task_should_compute_output(index)) continue;
    if (next->device() != node->device()) continue;  // another thread runs that node
    if (next->sequence_nr() == kUnnumbered) return true;
    if (origin_of(state, next->thread_id(), next->sequence_nr()) == origin) return true;
  }
  return false;
}

// A lower bound on what autograd spends per node to call any callback: a RecordFunction and its
// name.
const Tick range_ticks = [] {
  Tick best = std::numeric_limits<Tick>::max();
  for (int attempt = 0; attempt < 50; ++attempt) {
    const Tick start = clock::now();
    {
      at::StepCallbacks callbacks(0, at::RecordScope::BACKWARD_FUNCTION);
      callbacks.callbacks_.push_back({nullptr, nullptr});
      at::RecordFunction(std::move(callbacks)).before(std::string("TransposeBackward0"));
    }
    best = std::min(best, clock::between(start, clock::now()));
  }
  return best;
}();

Token token_of(const at::RecordFunction& range) { return reinterpret_cast<std::uintptr_t>(&range); }

std::unique_ptr<at::ObserverContext> on_node_start(const at::RecordFunction& node);
void on_node_end(const at::RecordFunction& node, at::ObserverContext*);

// The RecordFunction callback for backward nodes. It is global, since a thread-local callback
// misses Python threads. Autograd spends 3% of a dispatch-bound step on any callback, even an empty
// one, so a pass that does not need the callback suspends it.
class Callback {
 public:
  void want(bool on) {
    const std::lock_guard lock(mutex);
    if (on && !wanted_) {
      observing_thread = at::RecordFunction::currentThreadId();
      first_observed_node = next_node_number();
    }
    wanted_ = on;
    is_inherited &= !on;
    update();
  }

  void suspend_for(int task) {
    const std::lock_guard lock(mutex);
    suspended_for_ = task;
    update();
  }

  int suspended_for() const { return suspended_for_.load(std::memory_order_relaxed); }

  std::mutex mutex;
  // A forked child never removes the callback. That takes a lock of torch's, which a thread of the
  // parent may have held at the fork: each thread takes it to copy the callbacks after a change.
  bool is_inherited = false;

 private:
  void update() {
    const bool on = wanted_ && suspended_for_ == kNoTask;
    if (on && !handle_) {
      handle_ = at::addGlobalCallback(at::RecordFunctionCallback(on_node_start, on_node_end)
                                          .scopes({at::RecordScope::BACKWARD_FUNCTION}));
    } else if (!on && handle_ && !is_inherited) {
      at::removeCallback(std::exchange(handle_, 0));
    }
  }

  bool wanted_ = false;
  std::atomic<int> suspended_for_{kNoTask};
  at::CallbackHandle handle_ = 0;
};

Callback* const callback = [] {
  const auto before = [] {
    callback->mutex.lock();
    // Updates this thread's copy of the callbacks, so that the child need not lock.
    at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  };
  const auto in_child = [] {
    callback->is_inherited = true;
    callback->mutex.unlock();
  };
  pthread_atfork(before, [] { callback->mutex.unlock(); }, in_child);
  return new Callback;
}();

// Ends a backward pass that ran without the callback. The engine owns this object with the pass, so
// the destructor runs even if the pass fails.
struct PassByTaps {
  ~PassByTaps() { end(); }

  void end() {
    leave(std::exchange(frame, 0));
    if (callback->suspended_for() == task) callback->suspend_for(kNoTask);
  }

  int task;
  Token frame;
};

// Suspends the callback for this pass if the taps can see all of its work. One frame then covers
// all the nodes, and each tap moves that frame to the current node's scope.
[[gnu::noinline]] bool leave_pass_to_taps(ThreadState& state, Frame frame) {
  Recording& recording = *state.recording();
  if (!frame.forward_under_grad || recording.has_backward_threads ||
      recording.device_status.device_type() != 0 ||
      state.thread_recording->stack.top().task > kNoTask || !is_graph_plain(first_observed_node)) {
    return false;
  }
  note_all_leaves(state);
  frame.follows_nodes = true;
  const auto pass = std::make_shared<PassByTaps>(frame.task, enter(state, frame));
  torch::autograd::Engine::get_default_engine().queue_callback([pass] { pass->end(); });
  callback->suspend_for(frame.task);
  return true;
}

[[gnu::flatten]] std::unique_ptr<at::ObserverContext> on_node_start(
    const at::RecordFunction& node) {
  ThreadState& state = ThreadState::current();
  if (!state.armed() || state.muted) return nullptr;
  OwnCost::Sample sample(state.thread_recording->own_cost, 0, range_ticks);
  const auto sequence = static_cast<std::uint64_t>(node.seqNr());
  if (sequence == kUnnumbered &&
      !scope_of_compiled_leaf(*state.recording(), current_backward_task())) {
    state.recording()->gradients.note_gradient(accumulating_leaf(),
                                               state.thread_recording->gradient_cursor);
  }
  Frame frame = node_frame(state, current_backward_task(), node.forwardThreadId(), sequence);
  // Under create_graph, grad mode is on for all of backward, so it does not indicate recomputation.
  frame.forward_under_grad = !c10::GradMode::is_enabled();
  if (frame.task > state.newest_task) [[unlikely]] {
    state.newest_task = frame.task;
    const std::uint64_t steps = state.recording()->optimizer_steps.load();
    state.thread_recording->update.begin(steps);
    if (state.forward_thread) state.forward_thread->update.begin(steps);
    const Tick start = clock::now();
    const bool is_left = leave_pass_to_taps(state, frame);
    sample.leave_out(start);
    if (is_left) return nullptr;
  }
  if (state.recording()->weights.has_shapes()) [[unlikely]] {
    frame.has_child_weights |= node_may_use_child_weights(*state.recording(), frame.place.scope);
  }
  frame.token = token_of(node);
  frame.account = state.thread_recording->stack.trailing_account(frame);
  enter(state, frame);
  return nullptr;
}

[[gnu::flatten]] void on_node_end(const at::RecordFunction& node, at::ObserverContext*) {
  ThreadState& state = ThreadState::current();
  if (!state.thread_recording) return;
  const OwnCost::Sample sample(state.thread_recording->own_cost);
  if (node.seqNr() == -1 && state.armed() && !state.muted) {
    if (const auto leaf = compiled_leaf_with_gradient(*state.recording())) {
      state.recording()->gradients.note_gradient(leaf);
    }
  }
  if (node.seqNr() == -1 && memory::Follower::is_following()) {
    memory::note_gradient_of(reinterpret_cast<c10::TensorImpl*>(accumulating_leaf()));
  }
  const bool keep_spans = state.thread_recording->timer().has_open_span() && scope_continues(state);
  state.thread_recording->stack.pop(token_of(node), next_node_number(), clock::now(), keep_spans);
}

}  // namespace

void observe_backward(bool on) { callback->want(on); }

[[gnu::hot]] int current_backward_task() { return torch::autograd::get_current_graph_task_id(); }

std::uintptr_t accumulating_leaf() {
  using torch::autograd::AccumulateGrad;
  const auto node = torch::autograd::get_current_node();
  if (!node || typeid(*node) != typeid(AccumulateGrad)) return 0;
  const at::Tensor& leaf = static_cast<const AccumulateGrad&>(*node).variable;
  return reinterpret_cast<std::uintptr_t>(leaf.unsafeGetTensorImpl());
}

ScopeId scope_of_current_node(ThreadState& state) {
  const Frame& top = state.thread_recording->stack.top();
  const auto node = torch::autograd::get_current_node();
  if (!node) return top.place.scope;
  std::uint64_t thread = node->thread_id(), sequence = node->sequence_nr();
  if (sequence == kUnnumbered) {
    const Feeder* feeder = last_feeder(node.get(), top.task);
    if (!feeder) return top.place.scope;
    thread = feeder->thread;
    sequence = feeder->sequence;
  }
  return state.recording()->scopes.during(origin_of(state, thread, sequence), top.place.regions);
}

[[gnu::hot, gnu::flatten, gnu::noinline]] void follow_current_node(ThreadState& state) {
  ScopeStack& stack = state.thread_recording->stack;
  const ScopeId scope = scope_of_current_node(state);
  if (scope == stack.top().place.scope) return;
  Row& account = state.recording()->table.row({scope, Phase::backward},
                                              state.thread_recording->account_cursor);
  stack.move_top(scope, account, next_node_number(), clock::now());
}

void notice_pass(ThreadState& state, int task) {
  if (const int other = callback->suspended_for(); other != kNoTask && other != task) {
    callback->suspend_for(kNoTask);
    note_all_leaves(state);
  }
}

[[gnu::noinline]] Frame frame_between_nodes(ThreadState& state, int task) {
  notice_pass(state, task);
  const auto node = torch::autograd::get_current_node();
  if (!node) return node_frame(state, task, 0, kUnnumbered);
  return node_frame(state, task, node->thread_id(), node->sequence_nr());
}

}  // namespace flopsx

#include "torch/compiled/generated_code.h"

#include <torch/csrc/autograd/variable.h>

#include <atomic>
#include <unordered_set>
#include <utility>

#include "torch/backward/nodes.h"
#include "torch/device/graphs.h"
#include "torch/thread/facts.h"

namespace flopsx {
namespace {

constinit thread_local GeneratedRun* current_run = nullptr;

struct LastBackward {
  const Recording* recording = nullptr;
  int task = kNoTask;
  std::shared_ptr<const Route::Leaves> leaves;
};

thread_local LastBackward last_backward;
std::atomic<bool> has_run_backward{false};  // spares eager programs the thread-local

std::unordered_set<Route*>& tallying() {
  static auto& routes = *new std::unordered_set<Route*>;
  return routes;
}

// Under detail="module" a share's row is its scope's account. Its work only serves to divide the
// fused op's time later.
void add_share(Row& row, bool counts_call, const cost::Cost& cost, std::uint64_t times) {
  if (counts_call) row.calls.add(times);
  row.bytes.add(cost.bytes * times);
  row.macs.add(cost.macs * times);
  row.other_flops.add(cost.other_flops * times);
}

}  // namespace

std::optional<ScopeId> scope_of_compiled_leaf(const Recording& recording, int task,
                                              const void* leaf) {
  // Relaxed: only the thread that set the flag has anything to find.
  if (!has_run_backward.load(std::memory_order_relaxed)) return std::nullopt;
  const LastBackward& last = last_backward;
  if (last.task != task || last.recording != &recording) return std::nullopt;
  const auto found = last.leaves->find(reinterpret_cast<std::uintptr_t>(leaf));
  return found == last.leaves->end() ? std::nullopt : std::optional(found->second);
}

std::optional<Place> observed_place() {
  ThreadState& state = ThreadState::current();
  if (!state.observes_ops()) return std::nullopt;
  return continuing_frame(state).place;
}

Route::~Route() {
  settle();
  tallying().erase(this);
}

void Route::settle_all() {
  for (Route* route : tallying()) route->settle();
}

void Route::change_costs(const std::shared_ptr<const ShareCosts>& costs) {
  costs_ ? settle() : void(tallying().insert(this));
  costs_ = costs;
}

void Route::settle() {
  if (const std::uint64_t runs = std::exchange(runs_, 0)) {
    for (const ModuleCalls& each : module_calls) each.account->calls.add(each.count * runs);
  }
  for (GeneratedCall& call : calls) {
    const std::uint64_t times = std::exchange(call.tally, 0);
    if (times == 0) continue;
    if (call.has_unknown_mask) recording->unknown_masks.add(times);
    for (const auto& [key, row, slot, counts_call] : call.shares)
      add_share(*row, counts_call, costs_->by_slot[slot], times);
  }
}

GeneratedRun::GeneratedRun(Route& route, std::shared_ptr<const ShareCosts> costs)
    : route_(route), costs_(std::move(costs)), outer_(std::exchange(current_run, nullptr)) {
  ThreadState& state = ThreadState::current();
  if (state.recording() != route.recording.get() || !state.thread_recording) return;
  current_run = this;
  frame_.token = state.thread_recording->stack.new_token();
  is_observed_ = state.observes_ops();
  if (!is_observed_) return;
  const Frame around = continuing_frame(state);
  frame_.place = around.place;
  frame_.task = around.task;
  if (route.leaves) {
    last_backward = {route.recording.get(), frame_.task, route.leaves};
    has_run_backward.store(true, std::memory_order_relaxed);
  }
  if (!state.thread_recording->capture.is_capturing()) [[likely]] {
    route.tally_at(costs_);
    ++route.runs_;
  } else if (Table* table = capturing_table(state)) {
    for (const auto& each : route.module_calls) table->row(each.key).calls.add(each.count);
  }
}

GeneratedRun::~GeneratedRun() {
  release_ops(ThreadState::current());
  end_call();
  current_run = outer_;
}

void GeneratedRun::mark(std::uint64_t number) {
  GeneratedRun* run = current_run;
  if (run && run->route_.code == number >> kCallBits) {
    run->move_to(number & ((1 << kCallBits) - 1));
  }
}

bool GeneratedRun::count_replay() {
  GeneratedRun* run = current_run;
  if (!run || !run->is_observed_ || run->in_call_) return false;
  Route& route = run->route_;
  // Either the whole code was captured, so no mark has run, or the last mark named a partition.
  const std::size_t which = route.partitions.size() == 1 && run->index_ == std::size_t(-1)
                                ? 0
                                : run->index_ - route.calls.size();
  if (which >= route.partitions.size()) return false;
  route.tally_at(run->costs_);
  const auto [begin, end] = route.partitions[which];
  for (std::size_t index = begin; index < end; ++index) ++route.calls[index].tally;
  return true;
}

[[gnu::noinline]] void GeneratedRun::end_call() {
  if (std::exchange(in_call_, false)) leave(frame_.token);
}

void GeneratedRun::release_ops(ThreadState& state) {
  if (std::exchange(claims_ops_, false)) state.in_claimed_op = false;
}

[[gnu::flatten]] void GeneratedRun::move_to(std::size_t index) {
  ThreadState& state = ThreadState::current();
  index_ = index;
  release_ops(state);
  if (index >= route_.calls.size() || state.recording() != route_.recording.get() ||
      !state.observes_ops()) [[unlikely]] {
    return end_call();
  }
  ScopeStack& stack = state.thread_recording->stack;
  Route::GeneratedCall& call = route_.calls[index];
  if (call.claims_ops) claims_ops_ = state.in_claimed_op = true;
  const bool may_be_captured = stack.open_capture() || (call.is_fused && call.key.device != 0);
  if (may_be_captured && state.thread_recording->capture.is_capturing()) [[unlikely]] {
    return capture(state, call);
  }
  if (!is_observed_) return end_call();

  // The rows are charged when the call ends, and the prefetch has them in the cache by then.
  __builtin_prefetch(call.account, 1);
  __builtin_prefetch(&call + 1, 1);
  if (call.is_fused) {
    __builtin_prefetch(call.op_row, 1);
    route_.tally_at(costs_);
    ++call.tally;
  }
  if (in_call_ && !call.op_row && !frame_.opaque_op && call.account == frame_.account) return;
  frame_.place.scope = call.key.scope;
  frame_.place.phase = call.key.phase;
  frame_.account = call.account;
  frame_.opaque_op = call.op_row;
  frame_.spans_device = call.op_row || !route_.recording->counts_ops;
  if (std::exchange(in_call_, true)) {
    stack.replace(frame_, next_node_number(), clock::now());
  } else {
    stack.push(frame_, next_node_number(), clock::now());
  }
}

// Counts a call into the graph that is being captured, for each of its replays. The call's scopes
// are moved under the current scope, which a route that was made in a skipped step could not know.
void GeneratedRun::capture(ThreadState& state, const Route::GeneratedCall& call) {
  end_call();
  Table* table = capturing_table(state);
  if (!table) return;
  Frame frame = continuing_frame(state);
  const auto moved = [&, onto = frame.place.scope](Key key) {
    key.scope = route_.recording->scopes.graft(key.scope, route_.base, onto);
    return key;
  };
  const Key key = moved(call.key);
  frame.token = frame_.token;
  frame.place.scope = key.scope;
  frame.place.phase = key.phase;
  frame.account = is_observed_ ? call.account : nullptr;
  frame.opaque_op = call.op_row ? &table->row(key) : nullptr;
  frame.forward_under_grad = false;
  if (call.is_fused) {
    for (const Route::Share& share : call.shares) {
      add_share(table->row(moved(share.key)), share.counts_call, costs_->by_slot[share.slot], 1);
    }
  }
  frame_.account = nullptr;
  in_call_ = true;
  state.thread_recording->stack.push(frame, next_node_number(), clock::now());
}

}  // namespace flopsx

#include "recording/scope_stack.h"

#include <atomic>

namespace flopsx {

ScopeStack::ScopeStack(Table& table, SequenceLog& log, CaptureState& capture, ThreadTimer& timer)
    : log_(log), capture_(capture), timer_(&timer), outside_(&table.row({})) {
  frames_.reserve(32);  // allocated now rather than between two of the user's tensors: see pool.h
  clear();
}

void ScopeStack::clear() {
  // Tokens differ between stacks, and the top bit sets them apart from addresses used as tokens.
  static std::atomic<std::uint64_t> stacks{0};
  last_token_ = std::uint64_t{1} << 63 | ++stacks << 40;
  frames_.assign(1, Frame{});
  frames_[0].task = kNoTask - 1;
  standing_.store({}, std::memory_order_relaxed);
  pause();
}

void ScopeStack::resume(Tick now) {
  pause();
  running_ = true;
  since_ = now;
  op_ticks_ = 0;
  switch_spans(now);
}

void ScopeStack::pause() {
  running_ = false;
  caller_ = nullptr;
  waited_ticks_ = 0;
  timer_->forget();
}

void ScopeStack::charge(Row* account, Tick now) {
  if (!running_) [[unlikely]] {
    return;
  }
  if (top().opaque_op || trace_ || timer_->uses_device()) [[unlikely]] {
    charge_others(account, now);
  } else if (account) {
    account->host_ticks.add(clock::between(since_, now));
  }
  since_ = now;
  op_ticks_ = 0;
}

void ScopeStack::charge_others(Row* account, Tick now) {
  charge_host(account, now);
  if (timer_->uses_device()) end_code(account || !empty() ? account : outside_, now);
}

void ScopeStack::charge_host(Row* account, Tick now) {
  Tick ticks = clock::between(since_, now);
  // Relaxed: autograd's queue orders a worker's additions before the caller's return.
  if (caller_ && account) caller_->waited_ticks_.fetch_add(ticks, std::memory_order_relaxed);
  if (waited_ticks_.load(std::memory_order_relaxed)) {
    ticks = clock::between(waited_ticks_.exchange(0, std::memory_order_relaxed), ticks);
  }
  if (account) account->host_ticks.add(ticks);
  Row* op = top().opaque_op;
  if (op) op->host_ticks.add(clock::between(op_ticks_, ticks));
  if (trace_) trace_->note_interval(account, op, since_, now);
}

void ScopeStack::charge_until_silence() {
  if (!running_ || last_seen_ <= since_) return;
  charge_host(top().account, last_seen_);
  since_ = last_seen_;
  op_ticks_ = 0;
}

void ScopeStack::give_silence_to(ScopeId scope, Row& account) {
  charge_until_silence();
  frames_.back().place.scope = scope;
  frames_.back().account = &account;
  if (affects_device()) switch_spans(since_);
}

void ScopeStack::skip_idle_time(Tick now) {
  charge_until_silence();
  since_ = now;
  waited_ticks_.store(0, std::memory_order_relaxed);
}

void ScopeStack::abandon_top(Tick now) {
  skip_idle_time(now);
  timer_->forget();
}

void ScopeStack::split_top(Tick now) {
  frames_.back().is_split = true;
  frames_.back().spans_device = false;
  switch_spans(now);
}

void ScopeStack::end_code(Row* account, Tick now) {
  timer_->note_interval(account, since_, now);
  if (!timer_->end_code(account, depth())) return;
  if (const auto stream = capture_.likely_target().stream) {
    timer_->check_code(*stream, account, since_);
  }
}

void ScopeStack::expect_device_work(Tick now) {
  if (running_ && capture_.knows_device()) timer_->expect_work(now);
}

void ScopeStack::work_for(const ScopeStack& caller, Tick now) {
  if (!capture_.knows_device()) return;
  caller_ = &caller;
  skip_idle_time(now);
  expect_device_work(now);
}

void ScopeStack::use(ThreadTimer& timer) {
  if (&timer != timer_) {
    timer_->forget();
    timer_ = &timer;
  }
  is_followed_ = timer.follows_scopes() || graph_;
}

void ScopeStack::join_capture(std::shared_ptr<CapturedGraph> graph) {
  graph_ = std::move(graph);
  is_followed_ = timer_->follows_scopes() || graph_;
  if (is_followed_) announce_launcher();
}

void ScopeStack::announce_launcher() {
  using Standing = ThreadTimer::Standing;
  const Frame& frame = top();
  Launcher launcher{frame.place.scope, frame.place.phase, frame.opaque_op, frame.communicates};
  if (CapturedGraph* graph = open_capture()) {
    graph->follow(launcher);
    // The row belongs to the graph, which may be freed before a record arrives.
    launcher.row = nullptr;
  }
  if (!running_ || !timer_->follows_scopes()) return;
  timer_->follow(launcher, empty()         ? Standing::outside
                           : frame.account ? Standing::in_scope
                                           : Standing::unobserved);
}

void ScopeStack::switch_spans(Tick now) {
  if (is_followed_) announce_launcher();
  const Frame& frame = top();
  Row* owner = nullptr;
  if (frame.spans_device && running_ && !open_capture())
    owner = frame.opaque_op ? frame.opaque_op : frame.account;
  if (owner != timer_->owner()) timer_->hand_over(owner, frame.communicates, now);
  // In a backward pass, a span waits for the first op.
  if (!owner || frame.is_pass) return;
  if (const auto stream = capture_.likely_target().stream) {
    timer_->open_span(*stream, now, frame.opaque_op != nullptr);
  }
}

void ScopeStack::push(const Frame& frame, std::uint64_t sequence, Tick now) {
  charge(top().account, now);
  frames_.push_back(frame);
  note_top(sequence);
  if (affects_device()) switch_spans(now);
}

void ScopeStack::pop(std::uint64_t token, std::uint64_t sequence, Tick now) {
  std::size_t depth = frames_.size() - 1;
  while (depth > 0 && frames_[depth].token != token) --depth;
  if (depth == 0) return;
  charge(top().account, now);
  const Frame& frame = frames_[depth];
  const bool is_outside = frame.place.scope == frame.place.regions && !frame.opaque_op &&
                          frame.place.phase == Phase::forward;
  if (frame.account && !is_outside) note_work(now);
  while (frames_.size() > depth) frames_.pop_back();
  note_top(sequence);
  if (affects_device()) switch_spans(now);
}

void ScopeStack::move_top(ScopeId scope, Row& account, std::uint64_t sequence, Tick now) {
  charge(top().account, now);
  frames_.back().place.scope = scope;
  frames_.back().account = &account;
  note_top(sequence);
  if (affects_device()) switch_spans(now);
}

void ScopeStack::flush(Tick now) {
  charge(top().account, now);
  timer_->hand_over(timer_->owner(), top().communicates, now);
}

}  // namespace flopsx

// One thread's stack of scopes, and the clock that charges its time to them.
//
// Time is charged at each push and pop, to the frame that was on top. So every tick belongs to
// exactly one scope, and a parent's time is the sum of its own and its children's.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/clock.h"
#include "core/scope_tree.h"
#include "core/sequence_log.h"
#include "core/table.h"
#include "device/capture_state.h"
#include "device/time_source.h"
#include "recording/captured_graph.h"
#include "recording/timeline/thread_trace.h"

namespace torch::autograd {
struct Node;  // only its address is used here
}

namespace flopsx {

inline constexpr int kNoTask = -1;  // no backward pass is running on this thread

struct Place {
  ScopeId scope = kOutside;
  ScopeId regions = kOutside;  // the scope of the innermost region that is open on this thread
  Phase phase = Phase::forward;
};

struct Frame {
  std::uint64_t token = 0;  // names the frame for pop()
  Row* account = nullptr;   // is charged the frame's time; null while time should not count
  // An op without a formula, which is charged the time that its inner ops leave.
  Row* opaque_op = nullptr;
  Place place;
  int task = kNoTask;
  bool spans_device = false;  // kernels may run in this frame without passing a tap
  bool communicates = false;  // `opaque_op` is a collective
  // Work in this frame with grad mode on is forward work: a recomputation in a backward node, or an
  // optimizer's closure.
  bool forward_under_grad = false;
  bool has_child_weights = false;
  bool is_pass = false;  // the frame covers this thread's part of a backward pass
  // The frame is moved to each node's scope. It is a pass's, or that of a region right above it.
  bool follows_nodes = false;
  bool is_split = false;  // any op may be this thread's last in the pass, so it needs its own frame
  torch::autograd::Node* node = nullptr;  // the one that the frame was last moved to
};

class ScopeStack {
 public:
  ScopeStack(Table& table, SequenceLog& log, CaptureState& capture, ThreadTimer& timer);

  ThreadTimer& timer() const { return *timer_; }
  void use(ThreadTimer& timer);
  void use(ThreadTrace& trace) { trace_ = &trace; }

  // The graph that this thread's work is being captured into, if that is known.
  CapturedGraph* open_capture() const {
    return graph_ && graph_->is_open() ? graph_.get() : nullptr;
  }
  void join_capture(std::shared_ptr<CapturedGraph> graph);

  // Notes that an op begins during a graph capture, so the nodes captured so far are not that op's.
  void note_captured_op() { announce_launcher(); }

  // The bottom frame stands for "in no scope". It matches no task, and takes no time.
  const Frame& top() const { return frames_.back(); }
  bool empty() const { return frames_.size() == 1; }
  std::size_t depth() const { return frames_.size() - 1; }
  std::uint64_t new_token() { return ++last_token_; }

  // `sequence` is the number that autograd will give to this thread's next node.
  void push(const Frame& frame, std::uint64_t sequence, Tick now);

  // Pops the frame and any frames left open above it. An unknown token is ignored.
  void pop(std::uint64_t token, std::uint64_t sequence, Tick now);

  // Replaces the open frame that has the same token, as pop() followed by push() would.
  void replace(const Frame& frame, std::uint64_t sequence, Tick now) {
    if (top().token != frame.token) [[unlikely]] {
      pop(frame.token, sequence, now);
      return push(frame, sequence, now);
    }
    charge(top().account, now);
    frames_.back() = frame;
    note_top(sequence);
    if (affects_device()) switch_spans(now);
  }
  // Moves the top frame to another scope, after charging its time so far.
  void move_top(ScopeId scope, Row& account, std::uint64_t sequence, Tick now);

  // What the top frame is. Any thread may ask.
  struct Standing {
    ScopeId scope : kScopeBits;
    std::uint32_t is_in_op : 1;
    std::uint32_t is_muted : 1;
    std::uint32_t unused : 6;
  };
  Standing standing() const { return standing_.load(std::memory_order_relaxed); }

  // When a frame last ended that was neither a region nor muted. Any thread may ask.
  Tick last_work() const { return last_work_.load(std::memory_order_relaxed); }
  void note_work(Tick now) { last_work_.store(now, std::memory_order_relaxed); }

  void begin_node(torch::autograd::Node* node, bool has_child_weights, Tick now) {
    frames_.back().node = node;
    frames_.back().has_child_weights = has_child_weights;
    last_seen_ = now;
  }
  void split_top(Tick now);

  // When this thread was last seen to do anything.
  Tick silent_since() const { return std::max(since_, last_seen_); }
  // Moves the top frame to another scope, as if that had happened when the silence began.
  void give_silence_to(ScopeId scope, Row& account);
  // Charges the top frame nothing for the silence, and drops the device work that it has open.
  void abandon_top(Tick now);

  void note_op(Tick start, Tick end) {
    op_ticks_ += clock::between(start, end);
    last_seen_ = end;
  }
  bool is_traced() const { return trace_; }
  void trace_op(const Row& row, Tick start, Tick end) {
    if (trace_) [[unlikely]] {
      trace_->note_op(row, start, end);
    }
  }
  void trace_interval(Tick now) {
    if (trace_ && running_) trace_->note_interval(top().account, top().opaque_op, since_, now);
  }
  // Identifies the counted op that is running. It differs from op to op, and is never 0.
  std::uint64_t op_stamp() const { return (since_ + op_ticks_) << 1 | 1; }
  // Tells the timer that an op on the device begins.
  void end_code(Tick now) { end_code(empty() ? outside_ : top().account, now); }

  // Says that this thread may launch kernels before its first op.
  void expect_device_work(Tick now);

  // This thread runs a backward pass on a device for `caller`, whose wait meanwhile is not time of
  // its own.
  void work_for(const ScopeStack& caller, Tick now);

  // Skips the silence, in which another thread ran the backward pass.
  void skip_idle_time(Tick now);

  // Charges the time so far, as if the top frame had ended and begun again.
  void flush(Tick now);

  // Frames are kept across a pause, but time is only charged while running.
  void resume(Tick now);
  void pause();

  // Sets the place of work that is in no frame, on a thread that runs work forked by another.
  void inherit(const Place& place) {
    frames_[0].place = place;
    log_.correct(place.scope);
  }

  // Lets `move` change the place and account of each frame, without closing any.
  template <class Move>
  void relocate(std::uint64_t sequence, Tick now, Move move) {
    charge(top().account, now);
    for (Frame& frame : frames_) move(frame);
    note_top(sequence);
    switch_spans(now);
  }

  // Removes a frame from the middle of the stack. `move` adjusts each frame above it.
  template <class Move>
  void remove(std::uint64_t token, std::uint64_t sequence, Tick now, Move move) {
    const auto found = std::ranges::find(frames_, token, &Frame::token);
    if (found == frames_.end()) return;
    charge(top().account, now);
    for (auto above = found + 1; above != frames_.end(); ++above) move(*above);
    frames_.erase(found);
    note_top(sequence);
    switch_spans(now);
  }
  const Frame* find(std::uint64_t token) const {
    const auto found = std::ranges::find(frames_, token, &Frame::token);
    return found == frames_.end() ? nullptr : &*found;
  }

  // Empties the stack, so that another thread can reuse it.
  void clear();

 private:
  void note_top(std::uint64_t sequence) {
    const Frame& frame = top();
    log_.enter(frame.place.scope, sequence);
    standing_.store({frame.place.scope, frame.opaque_op != nullptr, !frame.account && !empty()},
                    std::memory_order_relaxed);
  }
  void charge(Row* account, Tick now);
  [[gnu::noinline]] void charge_others(Row* account, Tick now);
  void charge_host(Row* account, Tick now);
  void charge_until_silence();
  [[gnu::noinline]] void end_code(Row* account, Tick now);
  bool affects_device() const {
    return __builtin_expect(top().spans_device | is_followed_ | (timer_->owner() != nullptr),
                            false);
  }
  [[gnu::noinline]] void switch_spans(Tick now);
  void announce_launcher();

  std::vector<Frame> frames_;
  Tick since_ = 0;
  Tick op_ticks_ = 0;
  Tick last_seen_ = 0;
  std::atomic<Tick> last_work_{0};
  std::atomic<Standing> standing_{Standing{0, 0, 0, 0}};
  const ScopeStack* caller_ = nullptr;
  mutable std::atomic<Tick> waited_ticks_{0};  // what other threads have spent for this one
  ThreadTrace* trace_ = nullptr;               // only for a timeline
  bool running_ = false;
  bool is_followed_ = false;  // the timer or a graph capture needs to know each change of scope
  std::uint64_t last_token_ = 0;
  SequenceLog& log_;
  CaptureState& capture_;
  ThreadTimer* timer_;
  Row* const outside_;
  std::shared_ptr<CapturedGraph> graph_;
};

}  // namespace flopsx

// Decides where one thread records device events, and to which row each interval belongs.
//
// An op lies between two events, the first of which it shares with the op before it. A kernel that
// bypasses the dispatcher would go to the next op that way. So the timer *checks* the code between
// ops, by ending it with an event of its own: all code in the first step and in short stretches
// after it, and always the code that has been seen to launch a kernel.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "device/events/event_queue.h"
#include "device/time_source.h"

namespace flopsx {

class EventSource;

// One thread's marks on one stream.
struct Track {
  Track(EventDevice& device, const StreamId& stream, std::uint64_t capacity,
        const IntervalLedger::Settings& settings, StreamState& state)
      : queue(device, stream, capacity, settings, state), state(state) {}

  EventQueue queue;
  StreamState& state;
  std::uint64_t polled_at = 0;  // the number of marks at the last poll
  Tick span_began = 0;
  bool span_has_work = false;
  std::atomic<bool> may_wait{false};  // the stream may be waiting for another stream
};

class EventTimer final : public ThreadTimer {
 public:
  EventTimer(EventSource& source, std::uint32_t thread_index)
      : source_(source), thread_(thread_index) {}

  Ticket begin_op(const StreamId& stream, Tick now) override;
  void end_op(Ticket ticket, Row& row, std::uint64_t bytes, Tick now) override;
  void open_span(const StreamId& stream, Tick now, bool has_work) override;
  void skip_op(Ticket ticket, Row& row, Tick now) override;
  bool end_code(const Row* account, std::size_t depth) override;
  void check_code(const StreamId& stream, Row* account, Tick began) override;
  void interrupt() override { last_ = nullptr; }
  void forget() override;

 private:
  void close_spans(Tick now) override;
  Track& track_for(const StreamId& stream);
  bool is_open(const Track& track) const;
  bool is_unbroken(const Track& track) const;
  bool is_in_first_step() const;
  bool checks_all_code() const;
  bool is_brief(const Track& track, const Row& row, std::uint64_t bytes) const;
  bool prepare(Track& track);
  bool begin(Track& track, Tick now);
  bool mark_code(Track& track, Row* account, Tick began);
  void finish_span(Track& track);
  bool mark(Track& track, Mark mark);

  EventSource& source_;
  const std::uint32_t thread_;
  Track* last_ = nullptr;  // holds this thread's latest mark
  std::vector<Track*> open_;
  Tick began_ = 0;  // when the running op began
  std::uint64_t marks_ = 0;
  std::uint32_t brief_ops_ = 0;
  const Track* checked_ = nullptr;  // has the last check of the first step
  std::uint64_t checked_until_ = 0;
  bool is_in_op_ = false;    // stays true if the op throws
  bool is_checked_ = false;  // no code has ended since the latest check
  // Only the frames that were open when the thread last changed streams are expected to wait for
  // one.
  std::size_t depth_ = 0;
  std::size_t depth_of_switch_ = 0;
  bool may_have_waited_ = false;
};

}  // namespace flopsx

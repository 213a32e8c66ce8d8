// Decides where one thread records device events, and to which row each interval belongs.
//
// An op lies between two events, the first of which it shares with the op before it.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "device/events/event_queue.h"
#include "device/time_source.h"

namespace flopsx {

class EventSource;

// One thread's events on one stream. `last_on_stream` is shared by all tracks of that stream.
struct Track {
  template <class... Arguments>
  explicit Track(std::atomic<const Track*>& last_on_stream, Arguments&... arguments)
      : queue(arguments...), last_on_stream(last_on_stream) {}

  EventQueue queue;
  std::atomic<const Track*>& last_on_stream;
  std::uint64_t marks_since_poll = 0;
  bool span_has_work = false;
  std::atomic<bool> may_wait{false};  // the stream may be waiting for another stream
};

class EventTimer final : public ThreadTimer {
 public:
  EventTimer(EventSource& source, std::uint32_t thread_index)
      : source_(source), thread_(thread_index) {}

  Ticket begin_op(const StreamId& stream, Tick now) override;
  void end_op(Ticket ticket, Row& row, Tick now) override;
  void open_span(const StreamId& stream, Tick now, bool has_work) override;
  void skip_op(Ticket ticket, Row& row, Tick now) override;
  void interrupt() override { last_ = nullptr; }
  void forget() override;

 private:
  void close_spans(Tick now) override;
  Track& track_for(const StreamId& stream);
  bool is_open(const Track& track) const;
  bool begin(Track& track, Tick now);
  bool mark(Track& track, Row* row, Interval interval, Tick now);
  void finish(Track& track, Row& row, Tick now);

  EventSource& source_;
  const std::uint32_t thread_;
  Track* last_ = nullptr;  // holds this thread's latest event
  std::vector<Track*> open_;
  bool shareable_ = false;
};

}  // namespace flopsx

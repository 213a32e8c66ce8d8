// Pending device timings: the events that one thread recorded on one stream, oldest first.
//
// Each event closes the interval since the one before it. Only neighbours are subtracted, because
// devices report float32 milliseconds, which lose precision with distance.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "core/clock.h"
#include "core/table.h"
#include "device/events/event_device.h"
#include "device/stream_work.h"

namespace flopsx {

enum class Interval : std::uint8_t {
  work,  // stream time of a row
  gap,   // the stream was left without work; the row is the scope that kept the host busy
};

class EventQueue {
 public:
  EventQueue(EventDevice& device, const StreamId& stream, std::uint64_t capacity,
             double seconds_per_tick, bool as_kernel_time = false, WorkJournal* journal = nullptr);
  ~EventQueue();

  const StreamId& stream() const { return stream_; }

  // Only the owning thread may call these three. `room` is how many more events fit, and must not
  // be zero for `mark`. With a null `row`, the interval is not charged.
  std::uint64_t room() const { return capacity_ - (written() - reusable()); }
  std::uint64_t written() const { return written_.load(std::memory_order_relaxed); }
  void mark(Row* row, Interval interval, Tick now);

  // Adds the finished intervals to their rows, and returns whether there were any. Any thread may
  // call it, and it never blocks.
  bool poll();

  // Waits for every event recorded so far, then adds the intervals. Any thread may call it.
  void drain();

  // The first event is never reused, since the first step is timed from it.
  RecordedEvent first_event() const { return {first_.load(), stream_.device}; }

  bool has_unread() const { return read_.load() != written_.load(); }
  std::uint64_t unread_work() const { return work_marked_.load() - work_read_.load(); }

 private:
  struct Mark {
    Event event;
    Row* row;
    Tick recorded;
    Interval interval;
  };

  Mark& at(std::uint64_t index) const { return marks_[index % capacity_]; }
  std::uint64_t reusable() const;
  std::uint64_t count_ready(std::uint64_t begin, std::uint64_t end);
  void read_until(std::uint64_t end);
  double charge(const Mark& previous, const Mark& mark);
  void list(std::uint64_t index, double seconds);

  EventDevice& device_;
  const StreamId stream_;
  const std::uint64_t capacity_;
  const double seconds_per_tick_;
  const bool as_kernel_time_;
  WorkJournal* const journal_;
  const std::unique_ptr<Mark[]> marks_;
  std::atomic<Event> first_{nullptr};
  std::uint64_t recycled_ = 1;  // the next mark to give up its event, once it has been read
  std::atomic<std::uint64_t> read_{0};
  std::atomic<std::uint64_t> written_{0};
  Counter work_marked_;
  Counter work_read_;
  std::mutex reader_;  // the owning thread only uses try_lock, so it never blocks
  double lead_seconds_ = 0;
  Tick reached_ = 0;  // when the stream came to the last event that was listed
};

}  // namespace flopsx

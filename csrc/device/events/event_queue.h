// Pending device timings: the marks that one thread made on one stream, oldest first.
//
// Each event closes the interval since the one before it. Only neighbours are subtracted, because
// devices report float32 milliseconds, which lose precision with distance.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "device/events/event_device.h"
#include "device/events/interval_ledger.h"
#include "device/events/marks.h"

namespace flopsx {

class EventQueue {
 public:
  EventQueue(EventDevice& device, const StreamId& stream, std::uint64_t capacity,
             const IntervalLedger::Settings& settings, const StreamState& state);
  ~EventQueue();

  const StreamId& stream() const { return stream_; }

  // Only the owning thread may call these three. `room` is how many more marks fit, and must not be
  // zero for `add`, which records an event unless the mark is a brief op's.
  std::uint64_t room() const { return capacity_ - (added_ - reusable()); }
  std::uint64_t added() const { return added_; }
  void add(const Mark& mark);

  // Adds the finished intervals to their rows. Any thread may call it. Only if `is_final` does it
  // wait for another reader, and it never waits for the device.
  void poll(bool is_final = false);

  // The row of the first interval that the stream has not finished, if it has one.
  const Row* oldest_unfinished();

  // The first event is never reused, since the first step is timed from it.
  RecordedEvent first_event() const { return {first_.load(), stream_.device}; }

  std::uint64_t read() const { return read_.load(std::memory_order_relaxed); }
  std::uint64_t unread() const { return clock::between(read_.load(), published_.load()); }
  std::uint64_t unread_work() const { return work_marked_.load() - work_read_.load(); }

  // Whether the stream ran out of work in the intervals that were read last, and has no backlog.
  bool waits_for_host() const { return waits_for_host_.load(std::memory_order_relaxed); }

 private:
  Mark& at(std::uint64_t index) const { return marks_[index % capacity_]; }
  std::uint64_t reusable() const;
  std::uint64_t next_with_event(std::uint64_t index) const;
  std::uint64_t end_of_ready(std::uint64_t begin, std::uint64_t end);
  bool note_pending(Mark& mark, Tick now);
  void subtract(std::uint64_t begin, std::uint64_t end);
  bool charge(std::uint64_t begin, std::uint64_t end);

  EventDevice& device_;
  const StreamId stream_;
  const std::uint64_t capacity_;
  const std::unique_ptr<Mark[]> marks_;
  std::vector<Event> spare_;
  std::atomic<Event> first_{nullptr};
  std::uint64_t added_ = 0;
  std::uint64_t recycled_ = 1;  // the next mark to give up its event, once it has been read
  std::atomic<std::uint64_t> published_{0};  // the marks up to the latest event
  std::atomic<std::uint64_t> read_{0};
  std::atomic<bool> waits_for_host_{false};
  Counter work_marked_;
  Counter work_read_;
  std::mutex reader_;  // the owning thread only uses try_lock, so it never blocks
  IntervalLedger ledger_;
};

}  // namespace flopsx

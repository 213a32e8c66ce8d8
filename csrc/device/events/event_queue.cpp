#include "device/events/event_queue.h"

#include <algorithm>
#include <cmath>

namespace flopsx {
namespace {

// An event that completes this soon after it was recorded found the stream with nothing queued.
constexpr double kCaughtUpSeconds = 20e-6;

// Makes the host's estimated lead decay, so that drift between the two clocks cannot add up to a
// false lead.
constexpr double kDriftAllowance = 1.001;

}  // namespace

EventQueue::EventQueue(EventDevice& device, const StreamId& stream, std::uint64_t capacity,
                       double seconds_per_tick, bool as_kernel_time, WorkJournal* journal)
    : device_(device),
      stream_(stream),
      capacity_(capacity),
      seconds_per_tick_(seconds_per_tick),
      as_kernel_time_(as_kernel_time),
      journal_(journal),
      marks_(new Mark[capacity]) {}

EventQueue::~EventQueue() {
  if (const Event first = first_.load()) device_.return_to_pool({&first, 1}, stream_.device);
  for (std::uint64_t index = recycled_; index < written(); ++index) {
    device_.return_to_pool({&at(index).event, 1}, stream_.device);
  }
}

// The number of marks that can be reused. The last one read is kept, to start the next interval.
std::uint64_t EventQueue::reusable() const {
  // Acquire: the reader has finished with the marks before this one.
  return std::max<std::uint64_t>(read_.load(std::memory_order_acquire), 1) - 1;
}

void EventQueue::mark(Row* row, Interval interval, Tick now) {
  Event event = recycled_ < reusable() ? at(recycled_++).event : nullptr;
  device_.record(event, stream_);
  const std::uint64_t index = written();
  if (index == 0) first_.store(event);
  at(index) = {event, row, now, interval};
  if (interval == Interval::work) work_marked_.add(1);
  // Release: publishes the mark to a reader on another thread.
  written_.store(index + 1, std::memory_order_release);
}

bool EventQueue::poll() {
  const std::unique_lock lock(reader_, std::try_to_lock);
  if (!lock) return false;
  const std::uint64_t begin = read_.load();
  device_.read_safely(stream_.device,
                      [this, begin] { read_until(count_ready(begin, written_.load())); });
  return read_.load() != begin;
}

void EventQueue::drain() {
  const std::lock_guard lock(reader_);
  // Acquire: pairs with the release in mark().
  const std::uint64_t end = written_.load(std::memory_order_acquire);
  if (end == read_.load()) return;
  device_.read_safely(stream_.device, [this, end] {
    const Event last = at(end - 1).event;
    if (!device_.is_ready(last, stream_.device)) device_.wait_for(last, stream_.device);
    read_until(end);
  });
}

// A stream completes its events in order, so a binary search finds the first unfinished event.
std::uint64_t EventQueue::count_ready(std::uint64_t begin, std::uint64_t end) {
  const auto ready = [&](std::uint64_t index) {
    return device_.is_ready(at(index).event, stream_.device);
  };
  if (begin == end || !ready(begin)) return begin;
  for (++begin; begin < end;) {
    const std::uint64_t middle = begin + (end - begin) / 2;
    ready(middle) ? begin = middle + 1 : end = middle;
  }
  return begin;
}

void EventQueue::read_until(std::uint64_t end) {
  for (std::uint64_t index = read_.load(); index < end; ++index) {
    const Mark& mark = at(index);
    const double seconds = mark.row ? charge(at(index - 1), mark) : 0;
    if (journal_) list(index, seconds);
    if (mark.interval == Interval::work) work_read_.add(1);
    // Release: hands the previous mark back to the thread that owns the queue.
    read_.store(index + 1, std::memory_order_release);
  }
}

// Adds an interval to the timeline. Events have no absolute time, so each is placed one interval
// after the previous event, but not before it was recorded or after it is read. Those limits also
// keep the two clocks from drifting apart.
void EventQueue::list(std::uint64_t index, double seconds) {
  const Mark& mark = at(index);
  if (index > 0 && !mark.row) {
    seconds =
        std::max(0.0, device_.seconds_between(at(index - 1).event, mark.event, stream_.device));
  }
  if (mark.row && mark.interval == Interval::work) {
    journal_->add({mark.recorded, reached_, static_cast<std::uint64_t>(std::llround(seconds * 1e9)),
                   mark.row, stream_.id, stream_.device.index});
  }
  const Tick after_interval = reached_ + static_cast<Tick>(seconds / seconds_per_tick_);
  reached_ = std::max(mark.recorded, std::min(after_interval, clock::now()));
}

// Adds the interval between two marks to the later mark's row, and returns its seconds.
double EventQueue::charge(const Mark& previous, const Mark& mark) {
  const double seconds =
      std::max(0.0, device_.seconds_between(previous.event, mark.event, stream_.device));
  const auto nanoseconds = static_cast<std::uint64_t>(std::llround(seconds * 1e9));
  const double host_seconds =
      static_cast<double>(clock::between(previous.recorded, mark.recorded)) * seconds_per_tick_;

  // How far the host is ahead of the stream. With no lead, the stream moves at the host's pace.
  lead_seconds_ = std::max(0.0, lead_seconds_ + seconds - host_seconds * kDriftAllowance);
  const bool paced_by_host = lead_seconds_ < kCaughtUpSeconds && seconds >= host_seconds / 2;

  if (mark.interval == Interval::gap) {
    // A gap that is longer than the host's pause had another cause, such as another stream.
    const bool is_hosts = seconds <= host_seconds * kDriftAllowance + kCaughtUpSeconds;
    mark.row->wait_nanoseconds.add(is_hosts ? nanoseconds : 0);
    return seconds;
  }
  if (paced_by_host) mark.row->wait_nanoseconds.add(nanoseconds);
  mark.row->device_nanoseconds.add(nanoseconds);
  if (as_kernel_time_) mark.row->kernel_nanoseconds.add(nanoseconds);
  return seconds;
}

}  // namespace flopsx

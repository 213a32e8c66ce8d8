#include "device/events/event_queue.h"

#include <algorithm>

namespace flopsx {
namespace {

// With this much work queued, the device is the slower even if it has just waited for the host.
constexpr double kBacklogSeconds = 1e-3;

bool is_timed_work(const Mark& mark) {
  return mark.interval == Interval::op || mark.interval == Interval::collective;
}

}  // namespace

EventQueue::EventQueue(EventDevice& device, const StreamId& stream, std::uint64_t capacity,
                       const IntervalLedger::Settings& settings, const StreamState& state)
    : device_(device),
      stream_(stream),
      capacity_(capacity),
      marks_(new Mark[capacity]),
      ledger_(settings, stream, state) {
  spare_.reserve(capacity + 1);
}

EventQueue::~EventQueue() {
  if (const Event first = first_.load()) spare_.push_back(first);
  for (; recycled_ < added_; ++recycled_) {
    if (const Event event = at(recycled_).event) spare_.push_back(event);
  }
  device_.return_to_pool(spare_, stream_.device);
}

// The number of marks that can be reused. The last one read is kept, to start the next interval.
std::uint64_t EventQueue::reusable() const {
  // Acquire: the reader has finished with the marks before this one.
  return std::max<std::uint64_t>(read_.load(std::memory_order_acquire), 1) - 1;
}

void EventQueue::add(const Mark& given) {
  for (const std::uint64_t end = reusable(); recycled_ < end; ++recycled_) {
    if (const Event event = at(recycled_).event) spare_.push_back(event);
  }
  Mark& mark = at(added_) = given;
  if (mark.interval == Interval::brief_op) return void(++added_);
  if (!spare_.empty()) {
    mark.event = spare_.back();
    spare_.pop_back();
  }
  device_.record(mark.event, stream_);
  if (added_ == 0) first_.store(mark.event);
  if (is_timed_work(mark)) work_marked_.add(1);
  // Release: publishes the marks to a reader on another thread.
  published_.store(++added_, std::memory_order_release);
}

void EventQueue::poll(bool is_final) {
  std::unique_lock lock(reader_, std::defer_lock);
  if (is_final ? (lock.lock(), false) : !lock.try_lock()) return;
  if (unread() == 0) return;
  device_.read_safely(stream_.device, [this] {
    // Acquire: pairs with the release in add().
    const std::uint64_t begin = read_.load(), end = published_.load(std::memory_order_acquire);
    const Tick now = clock::now();
    const std::uint64_t ready = end_of_ready(begin, end);
    const bool has_backlog = ready != end && note_pending(at(next_with_event(ready)), now);
    subtract(begin, ready);
    const bool has_waited = ready == begin ? waits_for_host() : charge(begin, ready);
    waits_for_host_.store(has_waited && !has_backlog, std::memory_order_relaxed);
  });
}

const Row* EventQueue::oldest_unfinished() {
  const std::lock_guard lock(reader_);
  return unread() ? at(next_with_event(read_.load())).row : nullptr;
}

std::uint64_t EventQueue::next_with_event(std::uint64_t index) const {
  while (!at(index).event) ++index;
  return index;
}

// Returns the index after the last finished event. A stream completes its events in order, so a
// binary search finds it. The first probe is the oldest event, which settles a long backlog.
std::uint64_t EventQueue::end_of_ready(std::uint64_t begin, std::uint64_t end) {
  for (std::uint64_t middle = begin; begin < end; middle = begin + (end - begin) / 2) {
    const std::uint64_t probed = next_with_event(middle);
    device_.is_ready(at(probed).event, stream_.device) ? begin = probed + 1 : end = middle;
  }
  return begin;
}

// An event that is still pending proves a lead, even over work that flopsx never saw. Returns
// whether that is a backlog.
bool EventQueue::note_pending(Mark& mark, Tick now) {
  const double lead = ledger_.seconds(mark.recorded, now) * (1 - kDriftAllowance) - kLatencySeconds;
  mark.least_lead = std::max(mark.least_lead, lead);
  return lead > kBacklogSeconds;
}

// Finds the stream time before each event. An interval that the stream passed faster than the host
// proves a lead at its start, and so at the earlier events too.
void EventQueue::subtract(std::uint64_t begin, std::uint64_t end) {
  for (std::uint64_t later = end; later > std::max<std::uint64_t>(begin, 1);) {
    Mark& mark = at(--later);
    while (!at(later - 1).event) --later;
    Mark& earlier = at(later - 1);
    mark.seconds =
        std::max(0.0, device_.seconds_between(earlier.event, mark.event, stream_.device));
    const double on_host = ledger_.seconds(earlier.recorded, mark.recorded) * (1 - kDriftAllowance);
    earlier.least_lead = std::max(earlier.least_lead, mark.least_lead + on_host - mark.seconds);
  }
}

bool EventQueue::charge(std::uint64_t begin, std::uint64_t end) {
  bool has_waited = false;
  for (std::uint64_t index = std::max<std::uint64_t>(begin, 1); index < end; ++index) {
    has_waited |= ledger_.charge(at(index - 1), at(index));
    if (is_timed_work(at(index))) work_read_.add(1);
  }
  // Release: hands the earlier marks back to the thread that owns the queue.
  read_.store(end, std::memory_order_release);
  return has_waited;
}

}  // namespace flopsx

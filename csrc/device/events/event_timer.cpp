#include "device/events/event_timer.h"

#include <algorithm>

#include "device/events/event_source.h"

namespace flopsx {
namespace {

// A thread collects its own finished timings, once in this many events. A background thread would
// compete with it for the driver's lock.
constexpr std::uint64_t kPollInterval = 64;

}  // namespace

Track& EventTimer::track_for(const StreamId& stream) {
  return last_ && last_->queue.stream() == stream ? *last_ : source_.track(thread_, stream);
}

bool EventTimer::is_open(const Track& track) const {
  return std::ranges::find(open_, &track) != open_.end();
}

bool EventTimer::mark(Track& track, Row* row, Interval interval, Tick now) {
  if (!source_.status_.attempt([&] { track.queue.mark(row, interval, now); })) return false;
  // Relaxed: the value only decides whether two ops share an event.
  track.last_on_stream.store(&track, std::memory_order_relaxed);
  last_ = &track;
  shareable_ = true;
  note_work(now);
  return true;
}

// Makes sure that an event starts the interval, and that the queue has room for the end event.
bool EventTimer::begin(Track& track, Tick now) {
  if (track.queue.room() < 2) source_.status_.attempt([&] { track.queue.poll(); });
  if (track.queue.room() < 2) {
    source_.status_.dropped.add(1);
    last_ = nullptr;
    return false;
  }
  if (source_.last_to_begin_.load(std::memory_order_relaxed) != &track) {
    source_.note_stream_switch(track);
  }
  // After work on another stream or by another thread, the time since our last event is not ours to
  // charge.
  const bool unbroken =
      last_ == &track && track.last_on_stream.load(std::memory_order_relaxed) == &track;
  const bool shareable = shareable_ && !track.may_wait.load(std::memory_order_relaxed);
  if (unbroken && shareable && clock::between(last_work_, now) < source_.pause_ticks_) return true;
  return mark(track, unbroken ? gap_account_ : nullptr, Interval::gap, now);
}

void EventTimer::finish(Track& track, Row& row, Tick now) {
  if (!mark(track, &row, Interval::work, now)) return;
  if (++track.marks_since_poll >= kPollInterval) {
    track.marks_since_poll = 0;
    // Polling is flopsx's own time, so the next op must not start from the event before it.
    source_.status_.attempt([&] { shareable_ = !track.queue.poll(); });
    if (track.may_wait.load(std::memory_order_relaxed) && source_.other_streams_are_done(track)) {
      track.may_wait.store(false, std::memory_order_relaxed);
      shareable_ = false;
    }
  }
}

EventTimer::Ticket EventTimer::begin_op(const StreamId& stream, Tick now) {
  Track& track = track_for(stream);
  if (is_open(track)) {
    std::erase(open_, &track);
    has_open_span_ = !open_.empty();
    finish(track, *owner_, now);
  }
  if (!begin(track, now)) return 0;
  shareable_ = false;  // stays false if the op throws
  return reinterpret_cast<Ticket>(&track);
}

void EventTimer::end_op(Ticket ticket, Row& row, Tick now) {
  Track* track = reinterpret_cast<Track*>(ticket);
  finish(*track, row, now);
  if (owner_) open_span(track->queue.stream(), now, true);
}

void EventTimer::skip_op(Ticket ticket, Row& row, Tick now) {
  row.device_nanoseconds.add(0);
  shareable_ = true;
  if (owner_) open_span(reinterpret_cast<Track*>(ticket)->queue.stream(), now, true);
}

void EventTimer::open_span(const StreamId& stream, Tick now, bool has_work) {
  if (!owner_) return;
  Track& track = track_for(stream);
  if (!is_open(track) && begin(track, now)) {
    open_.push_back(&track);
    has_open_span_ = true;
    track.span_has_work = false;
  }
  track.span_has_work |= has_work;
}

void EventTimer::close_spans(Tick now) {
  for (Track* track : open_) {
    // A capture may have begun on the stream since the span was opened.
    bool capturing = true;
    source_.status_.attempt(
        [&] { capturing = source_.device_.is_capturing(track->queue.stream()); });
    // Another thread may have used the stream too, as autograd's worker does while this one waits.
    const bool overtaken = track->last_on_stream.load(std::memory_order_relaxed) != track;
    if (capturing || overtaken) {
      source_.status_.dropped.add(track->span_has_work);
      last_ = nullptr;
    } else {
      finish(*track, *owner_, now);
    }
  }
  open_.clear();
  has_open_span_ = false;
}

void EventTimer::forget() {
  for (const Track* track : open_) source_.status_.dropped.add(track->span_has_work);
  open_.clear();
  has_open_span_ = false;
  last_ = nullptr;
  last_work_ = kNever;
}

}  // namespace flopsx

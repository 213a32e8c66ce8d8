#include "device/events/event_timer.h"

#include <algorithm>

#include "device/events/event_source.h"

namespace flopsx {
namespace {

// A thread collects its own finished timings, once in this many marks. A background thread would
// compete with it for the driver's lock.
constexpr std::uint64_t kPollInterval = 64;

// In a program that marks no steps, the first one is taken to end after this many marks.
constexpr std::uint64_t kMostMarksInFirstStep = 1 << 15;

// Later checks come in short stretches, so that no step is slower than the others. The period is a
// prime, which makes the stretches move through the step.
constexpr std::uint64_t kCheckPeriod = 4093, kCheckedMarks = 128;

// An op loses its event once this many of its calls were brief. Some of those calls keep theirs,
// since the lead is measured from the events that find the stream idle.
constexpr std::uint32_t kLeastBriefCalls = 4, kBriefOpsPerEvent = 17;

}  // namespace

Track& EventTimer::track_for(const StreamId& stream) {
  return last_ && last_->queue.stream() == stream ? *last_ : source_.track(thread_, stream);
}

bool EventTimer::is_open(const Track& track) const {
  return std::ranges::find(open_, &track) != open_.end();
}

// After work on another stream or by another thread, the time since our last mark is not ours.
bool EventTimer::is_unbroken(const Track& track) const {
  // Relaxed: the value only decides whether two ops share an event.
  return last_ == &track && track.state.last_to_mark.load(std::memory_order_relaxed) == &track;
}

bool EventTimer::is_in_first_step() const {
  return marks_ < kMostMarksInFirstStep && !source_.has_ended_step_.load(std::memory_order_relaxed);
}

bool EventTimer::checks_all_code() const {
  // What the first step has to show is only known once its events have been read.
  return is_in_first_step() || marks_ % kCheckPeriod >= kCheckPeriod - kCheckedMarks ||
         (checked_ && checked_->queue.read() < checked_until_);
}

// While the host is the slower, an event after a brief kernel shows nothing, and slows the job.
bool EventTimer::is_brief(const Track& track, const Row& row, std::uint64_t bytes) const {
  return track.queue.waits_for_host() && !track.may_wait.load(std::memory_order_relaxed) &&
         row.brief_calls.load(std::memory_order_relaxed) >= kLeastBriefCalls &&
         bytes <= row.brief_bytes.load(std::memory_order_relaxed) && !owner_ && !checks_all_code();
}

bool EventTimer::mark(Track& track, Mark mark) {
  mark.idle_account = gap_account_;
  // Read before the event is recorded. A time that was too late would feign a lasting lead.
  mark.recorded = clock::now();
  if (!source_.status_.attempt([&] { track.queue.add(mark); })) return false;
  track.state.last_to_mark.store(&track, std::memory_order_relaxed);
  last_ = &track;
  ++marks_;
  may_have_waited_ = is_checked_ = false;
  note_work(mark.recorded);
  if (mark.interval == Interval::op || mark.interval == Interval::brief_op) track.state.count_op();
  if (track.queue.added() - track.polled_at < kPollInterval) return true;
  track.polled_at = track.queue.added();
  source_.status_.attempt([&] { track.queue.poll(); });
  if (track.may_wait.load(std::memory_order_relaxed) && source_.other_streams_are_done(track)) {
    track.may_wait.store(false, std::memory_order_relaxed);
    may_have_waited_ = true;
  }
  return true;
}

// Returns whether the queue has room for a start and an end.
bool EventTimer::prepare(Track& track) {
  if (track.queue.room() < 2) source_.status_.attempt([&] { track.queue.poll(); });
  if (track.queue.room() < 2) return last_ = nullptr, false;
  if (last_ && last_ != &track) depth_of_switch_ = depth_;
  if (source_.last_to_begin_.load(std::memory_order_relaxed) != &track) {
    source_.note_stream_switch(track);
  }
  return true;
}

bool EventTimer::mark_code(Track& track, Row* account, Tick began) {
  if (!is_unbroken(track) || is_in_op_) return mark(track, {});
  const bool launches = account && account->launch_checks.load(std::memory_order_relaxed);
  const bool is_unclear = may_have_waited_ && !launches;
  return mark(track, {is_unclear ? Interval::code_or_wait : Interval::code, account, began});
}

bool EventTimer::end_code(const Row* account, std::size_t depth) {
  depth_ = depth;
  is_checked_ = false;
  if (last_ && last_->may_wait.load(std::memory_order_relaxed) && depth <= depth_of_switch_) {
    depth_of_switch_ = depth;
    may_have_waited_ = true;
  }
  if (!source_.limits_.checks_code || owner_ || is_in_op_) return false;
  if (checks_all_code()) return true;
  if (account && account->launch_checks.load(std::memory_order_relaxed)) return true;
  // The code that follows may launch directly, and it then needs a start.
  return source_.status_.direct_nanoseconds.load() && !(last_ && is_unbroken(*last_));
}

void EventTimer::check_code(const StreamId& stream, Row* account, Tick began) {
  Track& track = track_for(stream);
  is_checked_ = prepare(track) && mark_code(track, account, began);
  if (!is_in_first_step()) return;
  checked_ = &track;
  checked_until_ = track.queue.added();
}

// Makes sure that an event starts the interval, and that the queue has room for the end event.
bool EventTimer::begin(Track& track, Tick now) {
  if (!prepare(track)) return source_.status_.dropped.add(1), false;
  began_ = now;
  const bool may_wait = may_have_waited_ || track.may_wait.load(std::memory_order_relaxed);
  const bool can_share = !may_wait && clock::between(last_work_, now) < source_.pause_ticks_;
  if (is_unbroken(track) && !is_in_op_ && (is_checked_ || can_share)) return true;
  return mark_code(track, gap_account_, last_work_);
}

EventTimer::Ticket EventTimer::begin_op(const StreamId& stream, Tick now) {
  Track& track = track_for(stream);
  if (is_open(track)) {
    std::erase(open_, &track);
    has_open_span_ = !open_.empty();
    finish_span(track);
  }
  is_in_op_ = begin(track, now);
  return is_in_op_ ? reinterpret_cast<Ticket>(&track) : 0;
}

void EventTimer::end_op(Ticket ticket, Row& row, std::uint64_t bytes, Tick now) {
  Track& track = *reinterpret_cast<Track*>(ticket);
  is_in_op_ = false;
  bytes = std::max<std::uint64_t>(bytes, 1);
  const bool has_event = !is_brief(track, row, bytes) || ++brief_ops_ % kBriefOpsPerEvent == 0;
  const Interval interval = has_event ? Interval::op : Interval::brief_op;
  mark(track, {.interval = interval, .row = &row, .began = began_, .bytes = bytes});
  if (owner_) open_span(track.queue.stream(), now, true);
}

void EventTimer::skip_op(Ticket ticket, Row& row, Tick now) {
  row.device_nanoseconds.add(0);
  is_in_op_ = false;
  if (owner_) open_span(reinterpret_cast<Track*>(ticket)->queue.stream(), now, true);
}

void EventTimer::open_span(const StreamId& stream, Tick now, bool has_work) {
  if (!owner_) return;
  Track& track = track_for(stream);
  if (!is_open(track) && begin(track, now)) {
    open_.push_back(&track);
    has_open_span_ = true;
    is_in_op_ = false;
    track.span_began = now;
    track.span_has_work = false;
  }
  track.span_has_work |= has_work;
}

void EventTimer::finish_span(Track& track) {
  mark(track,
       {owner_communicates_ ? Interval::collective : Interval::op, owner_, track.span_began});
}

void EventTimer::close_spans(Tick) {
  for (Track* track : open_) {
    // A capture may have begun on the stream since the span was opened.
    bool capturing = true;
    source_.status_.attempt(
        [&] { capturing = source_.device_.is_capturing(track->queue.stream()); });
    // Another thread may have used the stream too, as autograd's worker does while this one waits.
    const bool overtaken = track->state.last_to_mark.load(std::memory_order_relaxed) != track;
    if (capturing || overtaken) {
      source_.status_.dropped.add(track->span_has_work);
      last_ = nullptr;
    } else {
      finish_span(*track);
    }
  }
  open_.clear();
  has_open_span_ = false;
}

void EventTimer::forget() {
  for (const Track* track : open_) source_.status_.dropped.add(track->span_has_work);
  open_.clear();
  has_open_span_ = is_in_op_ = false;
  last_ = nullptr;
  last_work_ = kNever;
}

}  // namespace flopsx

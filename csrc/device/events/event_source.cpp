#include "device/events/event_source.h"

namespace flopsx {

EventSource::EventSource(EventDevice& device, DeviceStatus& status, const EventLimits& limits)
    : device_(device),
      status_(status),
      limits_(limits),
      seconds_per_tick_(clock::seconds_per_tick()),
      pause_ticks_(static_cast<Tick>(limits.pause_seconds / seconds_per_tick_)) {}

Track& EventSource::track(std::uint32_t thread_index, const StreamId& stream) {
  const std::uint64_t device = stream.device.pack();
  const auto id = static_cast<std::uint64_t>(stream.id);
  const MapKey key{std::uint64_t{thread_index} << 16 | device, id};
  WorkJournal* journal = journals_ ? &journals_->at(key) : nullptr;
  const IntervalLedger::Settings settings{status_, seconds_per_tick_, as_kernel_time_, journal};
  StreamState& state = streams_.at({device, id}, most_ops_.at({device, 0}, 0));
  return tracks_.at(key, device_, stream, limits_.pending_per_stream, settings, state);
}

// C++ code can make one stream wait for another without flopsx seeing it. So while another stream
// may have unfinished work, each op records its own start event instead of reusing the previous
// op's end event. A wait then falls into the gap before the op.
void EventSource::note_stream_switch(const Track& track) {
  // Relaxed, all of these: they only decide whether an event is shared.
  const Track* last = last_to_begin_.exchange(&track, std::memory_order_relaxed);
  if (!last) first_track_.store(&track);
  if (!last || last->queue.stream() == track.queue.stream()) return;
  tracks_.for_each(
      [](const MapKey&, Track& each) { each.may_wait.store(true, std::memory_order_relaxed); });
}

bool EventSource::other_streams_are_done(const Track& track) {
  bool done = true;
  tracks_.for_each([&](const MapKey&, Track& other) {
    if (other.queue.stream() == track.queue.stream() || other.queue.unread() == 0) return;
    status_.attempt([&] { other.queue.poll(); });
    done = done && other.queue.unread() == 0;
  });
  return done;
}

void EventSource::collect() {
  tracks_.for_each([&](const MapKey&, Track& track) {
    if (track.queue.unread()) status_.attempt([&] { track.queue.poll(); });
  });
}

RecordedEvent EventSource::first_event() const {
  const Track* track = first_track_.load();
  return track ? track->queue.first_event() : RecordedEvent{};
}

void EventSource::for_each_stream(const std::function<void(const StreamId&)>& visit) {
  tracks_.for_each([&](const MapKey&, Track& track) { visit(track.queue.stream()); });
}

void EventSource::end_step() {
  if (first_track_.load()) has_ended_step_.store(true, std::memory_order_relaxed);
}

const Row* EventSource::oldest_unfinished() {
  collect();
  const Row* found = nullptr;
  tracks_.for_each([&](const MapKey&, Track& track) {
    const Row* row = track.queue.oldest_unfinished();
    if (row && (!found || track.state.computes())) found = row;
  });
  return found;
}

std::uint64_t EventSource::unfinished() {
  collect();
  std::uint64_t unread = 0;
  tracks_.for_each([&](const MapKey&, Track& track) { unread += track.queue.unread(); });
  return unread;
}

std::uint64_t EventSource::drain() {
  std::uint64_t unread = 0;
  tracks_.for_each([&](const MapKey&, Track& track) {
    status_.attempt([&] { track.queue.poll(/*is_final=*/true); });
    unread += track.queue.unread_work();
  });
  return unread;
}

}  // namespace flopsx

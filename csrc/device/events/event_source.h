// Device times from pairs of events, which any accelerator that torch supports can give.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/insert_only_map.h"
#include "device/device_status.h"
#include "device/events/event_device.h"
#include "device/events/event_queue.h"
#include "device/events/event_timer.h"
#include "device/time_source.h"

namespace flopsx {

struct EventLimits {
  double pause_seconds = 100e-6;  // after a longer host pause, an op records its own start
  std::uint64_t pending_per_stream = 16384;
  bool checks_code = true;  // false where spans cover all code
};

class EventSource final : public TimeSource {
 public:
  EventSource(EventDevice& device, DeviceStatus& status, const EventLimits& limits);

  ThreadTimer& timer_for(std::uint32_t thread_index) override {
    return timers_.at({thread_index, 0}, *this, thread_index);
  }
  void collect() override;
  RecordedEvent first_event() const override;
  const Row* oldest_unfinished() override;
  std::uint64_t unfinished() override;
  std::uint64_t drain() override;
  void for_each_stream(const std::function<void(const StreamId&)>& visit) override;
  void end_step() override;
  void list_work_in(WorkJournals& journals) override { journals_ = &journals; }

  // Makes stream times count as kernel times as well. Call it before any event is recorded.
  void stand_in_for_kernels() { as_kernel_time_ = true; }

 private:
  friend EventTimer;

  Track& track(std::uint32_t thread_index, const StreamId& stream);
  void note_stream_switch(const Track& track);
  bool other_streams_are_done(const Track& track);

  EventDevice& device_;
  DeviceStatus& status_;
  const EventLimits limits_;
  const double seconds_per_tick_;
  const Tick pause_ticks_;
  bool as_kernel_time_ = false;
  WorkJournals* journals_ = nullptr;
  std::atomic<const Track*> last_to_begin_{nullptr};
  std::atomic<const Track*> first_track_{nullptr};
  std::atomic<bool> has_ended_step_{false};
  InsertOnlyMap<std::atomic<std::uint64_t>> most_ops_{2};  // by device
  InsertOnlyMap<StreamState> streams_{4};
  InsertOnlyMap<Track> tracks_{4};
  InsertOnlyMap<EventTimer> timers_{4};
};

}  // namespace flopsx

// A one-stream device whose clock the test sets. Events are ready at once.
#pragma once

#include <atomic>
#include <deque>

#include "device/events/event_source.h"

class ScriptedDevice final : public flopsx::EventDevice {
 public:
  using Event = flopsx::Event;
  using DeviceId = flopsx::DeviceId;
  using StreamId = flopsx::StreamId;

  static constexpr StreamId kStream{{1, 0}, 0};

  StreamId current_stream(DeviceId) override { return kStream; }
  bool is_capturing(const StreamId&) override { return false; }

  void record(Event& event, const StreamId&) override {
    if (!event) event = &events.emplace_back();
    *static_cast<double*>(event) = clock;
  }

  void return_to_pool(std::span<const Event>, DeviceId) noexcept override {}
  void read_safely(DeviceId, const std::function<void()>& read) override { read(); }
  bool is_ready(Event, DeviceId) override { return true; }

  double seconds_between(Event start, Event end, DeviceId) override {
    return *static_cast<double*>(end) - *static_cast<double*>(start);
  }

  double clock = 0;
  std::deque<double> events;
};

inline auto events_of(ScriptedDevice& device) {
  return [&device](flopsx::DeviceStatus& status, flopsx::Table&) {
    return std::make_unique<flopsx::EventSource>(device, status, flopsx::EventLimits{});
  };
}

// Times steps as the device sees them, from one event at each boundary and at each pause.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "device/device_status.h"
#include "device/events/event_device.h"

namespace flopsx {

class DeviceLaps {
 public:
  // If more marks than this are pending on the device, the oldest steps get host times.
  static constexpr std::size_t kMostPending = 1024;

  // What the time since the last mark was: a pause, a part of the open step, time to discard, the
  // step's last part, or a pause that ends the step.
  enum class Lap : std::uint8_t { paused, part, dropped, last_part, paused_at_end };

  // The seconds of each step, or nothing for a step that lacks an event.
  using Times = std::vector<std::optional<double>>;

  DeviceLaps(EventDevice& device, DeviceStatus& status);
  ~DeviceLaps();

  // Sets the type of device that the program is assumed to use until an op names a device.
  void expect(std::uint8_t type) { expected_ = type; }
  bool is_in_use() const { return status_.device_type() != 0 || expected_ != 0 || !marks_.empty(); }

  // Starts the first step at an event that the caller continues to own.
  void begin_at(const RecordedEvent& start) { last_ = {start, Lap::paused, false}; }
  void mark(Lap lap);

  // Notes that part of the open step had no mark, so its device time is unknown.
  void lose_track() { open_.reset(); }

  // Adds the steps that the device has finished to `times`. It never waits.
  void collect(Times& times);

  // The open step's seconds up to the last mark, if all marks have been collected.
  std::optional<double> open_seconds() const;

 private:
  struct Mark : RecordedEvent {
    Lap lap = Lap::paused;
    bool is_ours = true;
  };

  bool can_use_device() const;
  bool is_ready(const Mark& mark);
  std::optional<double> seconds_to(const Mark& mark);
  void pass(std::optional<double> seconds, Times& times);
  void release(const Mark& mark);

  EventDevice& device_;
  DeviceStatus& status_;
  const int process_;
  std::uint8_t expected_ = 0;
  std::deque<Mark> marks_;
  Mark last_;
  std::optional<double> open_ = 0;
};

}  // namespace flopsx

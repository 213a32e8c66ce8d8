// Finds out when the device has finished the work so far. The caller polls, and so can give up or
// be interrupted, which a thread that synchronizes with a stuck stream cannot.
#pragma once

#include <cstdint>
#include <vector>

#include "device/device_status.h"
#include "device/events/event_device.h"
#include "device/time_source.h"

namespace flopsx {

class DeviceWait {
 public:
  // Records an event on each of the source's streams, and on the current stream. That is a stream
  // of `device_type` until the program is known to use another type. Synchronizing the whole device
  // instead would break another thread's graph capture.
  DeviceWait(EventDevice& device, DeviceStatus& status, TimeSource& source,
             std::uint8_t device_type);
  DeviceWait(const DeviceWait&) = delete;
  DeviceWait& operator=(const DeviceWait&) = delete;
  ~DeviceWait();

  // Falls as the device makes progress. It is zero once there is nothing to wait for.
  std::uint64_t unfinished();

 private:
  struct End {
    StreamId stream;
    Event event = nullptr;
  };

  void add(const StreamId& stream);

  EventDevice& device_;
  DeviceStatus& status_;
  TimeSource& source_;
  std::vector<End> ends_;
};

}  // namespace flopsx

// What timing by events needs from an accelerator. Any call may throw a device fault.
#pragma once

#include <functional>
#include <span>

#include "device/streams.h"

namespace flopsx {

class EventDevice : public Streams {
 public:
  // Records `event` on the stream. A null `event` is first replaced by one from the pool.
  virtual void record(Event& event, const StreamId& stream) = 0;
  virtual void return_to_pool(std::span<const Event> events, DeviceId device) noexcept = 0;

  // Runs `read` unless that could break a graph capture. The two calls below belong inside it.
  virtual void read_safely(DeviceId device, const std::function<void()>& read) = 0;
  virtual bool is_ready(Event event, DeviceId device) = 0;
  virtual double seconds_between(Event start, Event end, DeviceId device) = 0;
};

}  // namespace flopsx

// Where one thread's device work goes: to a stream, or into a graph that is being captured.
#pragma once

#include <optional>

#include "device/device_status.h"
#include "device/streams.h"

namespace flopsx {

class CaptureState {
 public:
  CaptureState(Streams& streams, DeviceStatus& status) : streams_(streams), status_(status) {}

  // At most one of the two is set, and neither after a device fault.
  struct Target {
    std::optional<StreamId> stream;
    std::optional<StreamId> captured_stream;
  };

  [[gnu::noinline]] Target target(DeviceId device) {
    if (device != last_device_) {
      last_device_ = device;
      status_.device.store(device, std::memory_order_relaxed);
    }
    return target_on(device);
  }

  // For work that names no device, assumes the device of the thread's last op.
  Target likely_target() {
    if (last_device_.type != 0) return target(last_device_);
    if (status_.device_type() == 0) return {};
    std::optional<DeviceId> device;
    status_.attempt([&] { device = status_.likely_device(streams_); });
    return device ? target_on(*device) : Target{};
  }

  bool knows_device() const { return status_.device_type() != 0; }
  bool is_capturing() { return likely_target().captured_stream.has_value(); }

 private:
  Target target_on(DeviceId device) {
    Target target;
    status_.attempt([&] {
      const StreamId stream = streams_.current_stream(device);
      (streams_.is_capturing(stream) ? target.captured_stream : target.stream) = stream;
    });
    return target;
  }

  Streams& streams_;
  DeviceStatus& status_;
  DeviceId last_device_;
};

}  // namespace flopsx

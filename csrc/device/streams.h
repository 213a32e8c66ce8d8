// Devices and their streams, as any source of device times knows them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

namespace flopsx {

struct alignas(2) DeviceId {
  std::uint8_t type = 0;   // 0 is the CPU, which has no streams
  std::int8_t index = -1;  // -1 is the calling thread's current device

  bool operator==(const DeviceId&) const = default;
  std::uint64_t pack() const { return std::uint64_t{type} << 8 | static_cast<std::uint8_t>(index); }
};

struct StreamId {
  DeviceId device;
  std::int64_t id = 0;

  bool operator==(const StreamId&) const = default;
};

using Event = void*;

struct RecordedEvent {
  Event event = nullptr;
  DeviceId device;
};

// Any call may throw a device fault.
class Streams {
 public:
  virtual ~Streams() = default;

  virtual StreamId current_stream(DeviceId device) = 0;
  virtual bool is_capturing(const StreamId& stream) = 0;

  // The number of nodes captured from `stream` into its graph so far, or zero if that is unknown.
  virtual std::size_t captured_nodes(const StreamId&) { return 0; }

  // Returns a device that the program has initialized, preferably the thread's current device.
  // Touching any other would create a context on it.
  virtual std::optional<DeviceId> device_in_use(std::uint8_t type) { return DeviceId{type}; }
};

}  // namespace flopsx

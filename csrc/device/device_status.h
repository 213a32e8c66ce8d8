// The health of a recording's device timing: the number of dropped timings, and the first fault.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>

#include "core/counters.h"
#include "device/streams.h"

namespace flopsx {

class DeviceStatus {
 public:
  DeviceStatus() = default;
  DeviceStatus(const DeviceStatus&) = delete;
  DeviceStatus& operator=(const DeviceStatus&) = delete;
  ~DeviceStatus() { delete fault_.load(); }

  // Runs device calls. The first fault is kept for a warning and ends device timing.
  template <class Calls>
  bool attempt(Calls calls) {
    if (faulted()) return false;
    try {
      calls();
      return true;
    } catch (const std::exception& error) {
      fail(error.what());
      return false;
    }
  }

  bool faulted() const { return fault_.load(std::memory_order_relaxed); }
  std::string fault() const { return faulted() ? *fault_.load() : std::string(); }

  Counter dropped;

  // Stream time between ops: that of kernels that bypassed the dispatcher, and that which may have
  // been either such kernels or a wait for another stream.
  Counter direct_nanoseconds;
  Counter unowned_nanoseconds;

  // The accelerator that the program is known to use. The type is 0 until one is known, and the
  // index may stay unknown for longer.
  std::atomic<DeviceId> device{};
  std::uint8_t device_type() const { return device.load(std::memory_order_relaxed).type; }

  // Guesses the device of work that names none. May throw a device fault.
  std::optional<DeviceId> likely_device(Streams& streams) const {
    const DeviceId known = device.load(std::memory_order_relaxed);
    if (known.type == 0) return std::nullopt;
    return known.index >= 0 ? known : streams.device_in_use(known.type);
  }

 private:
  [[gnu::noinline, gnu::cold]] void fail(const char* message) {
    const std::string* none = nullptr;
    const auto* text = new std::string(*message ? message : "unknown error");
    if (!fault_.compare_exchange_strong(none, text)) delete text;
  }

  std::atomic<const std::string*> fault_{nullptr};
};

}  // namespace flopsx

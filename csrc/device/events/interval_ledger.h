// Divides each interval between two events into the device's work and its wait for the host.
//
// An event completes when the stream reaches it, but no sooner than the host records it. The delay
// between the two is the host's *lead*. Within an interval, the stream surely works off the lead
// that it began with, and the lead that it ends with. In the rest it may have had nothing to do.
#pragma once

#include <cstdint>

#include "device/device_status.h"
#include "device/events/marks.h"
#include "device/stream_work.h"

namespace flopsx {

// Makes the estimated lead decay, so that drift between the two clocks cannot add up to a false
// one.
inline constexpr double kDriftAllowance = 1e-3;

// The longest that an event takes to complete on a stream that has nothing queued.
inline constexpr double kLatencySeconds = 20e-6;

class IntervalLedger {
 public:
  struct Settings {
    DeviceStatus& status;
    double seconds_per_tick;
    bool as_kernel_time = false;
    WorkJournal* journal = nullptr;
  };

  IntervalLedger(const Settings& settings, const StreamId& stream, const StreamState& state)
      : settings_(settings), stream_(stream), state_(state) {}

  double seconds(Tick start, Tick end) const {
    return static_cast<double>(clock::between(start, end)) * settings_.seconds_per_tick;
  }

  // Takes the marks in order. Returns whether the stream ran out of work before this one.
  bool charge(const Mark& previous, const Mark& mark);

 private:
  void charge_op(const Mark& mark, double working, double launching);
  bool charge_code(const Mark& mark, double working, bool has_waited);
  void add_work(const Mark& mark, double working, double launching);
  void add_wait(Row* row, double seconds) const;

  const Settings settings_;
  const StreamId stream_;
  const StreamState& state_;
  double lead_ = 0;
  double waited_ = 0;  // since the last event
  Tick listed_until_ = 0;
};

}  // namespace flopsx

// Converts the times of CUPTI's records to nanoseconds.
//
// They are nanoseconds already, unless torch.profiler has run in the process. Kineto makes CUPTI
// use the processor's cycle counter, for good. Registering another clock after that can corrupt
// records, so the clock is recognized instead: it is the one whose present reading is nearest to a
// record's.
#pragma once

#include <time.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/clock.h"

namespace flopsx {

class RecordClock {
 public:
  std::uint64_t nanoseconds(std::uint64_t time) const {
    const auto distance = [&](std::uint64_t now) { return now > time ? now - time : time - now; };
    // CUPTI's own clock is the second of these under WSL.
    const std::uint64_t from_default = std::min(distance(real_), distance(raw_));
    if (time == 0 || from_default <= distance(cycles_)) return time;
    static const long double rate = clock::seconds_per_cycle() * 1e9L;
    return static_cast<std::uint64_t>(std::llround(time * rate));
  }

 private:
  static std::uint64_t read(clockid_t which) {
    timespec now{};
    clock_gettime(which, &now);
    return static_cast<std::uint64_t>(now.tv_sec) * 1'000'000'000 + now.tv_nsec;
  }

  const std::uint64_t real_ = read(CLOCK_REALTIME);
  const std::uint64_t raw_ = read(CLOCK_MONOTONIC_RAW);
  const std::uint64_t cycles_ = clock::cycles();
};

}  // namespace flopsx

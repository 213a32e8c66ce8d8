// The host clock. The hot path stores raw ticks; seconds are worked out when a snapshot is taken.
#pragma once

#include <chrono>
#include <cstdint>

namespace flopsx {

using Tick = std::uint64_t;

namespace clock {

// True where the processor's time-stamp counter runs at one rate in every power state.
extern const bool uses_cycle_counter;

inline Tick steady_nanoseconds() {
  const auto elapsed = std::chrono::steady_clock::now().time_since_epoch();
  return static_cast<Tick>(std::chrono::nanoseconds(elapsed).count());
}

inline Tick now() {
#if defined(__x86_64__)
  if (uses_cycle_counter) [[likely]] {
    return __builtin_ia32_rdtsc();
  }
#endif
  return steady_nanoseconds();
}

// Counters of two cores can differ by a few ticks, which must not wrap around.
inline Tick between(Tick start, Tick end) { return end > start ? end - start : 0; }

// Calibrated against the steady clock since the library was loaded, so it gets more precise over
// time.
double seconds_per_tick();

}  // namespace clock
}  // namespace flopsx

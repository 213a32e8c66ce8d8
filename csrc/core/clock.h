// The host clock. The hot path stores raw ticks; seconds are worked out when a snapshot is taken.
#pragma once

#include <cstdint>

namespace flopsx {

using Tick = std::uint64_t;

namespace clock {

// The processor's time-stamp counter, or 0 if it has none.
inline Tick cycles() {
#if defined(__x86_64__)
  return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
  Tick count;
  asm volatile("mrs %0, cntvct_el0" : "=r"(count));
  return count;
#else
  return 0;
#endif
}

// Calibrated against the steady clock since the library was loaded, so it gets more precise over
// time.
double seconds_per_cycle();

// True where the time-stamp counter runs at one rate in every power state.
extern bool uses_cycle_counter;
extern Tick (*nanoseconds)();

inline Tick now() {
  if (uses_cycle_counter) [[likely]] {
    return cycles();
  }
  return nanoseconds();
}

// Counters of two cores can differ by a few ticks, which must not wrap around.
inline Tick between(Tick start, Tick end) { return end > start ? end - start : 0; }

inline double seconds_per_tick() { return uses_cycle_counter ? seconds_per_cycle() : 1e-9; }

// Lets a simulated device supply the host's time as well, or with null restores the real clock. No
// recording may span the call.
void replace(Tick (*simulated_nanoseconds)());

}  // namespace clock
}  // namespace flopsx

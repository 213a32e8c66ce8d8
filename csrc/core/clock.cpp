#include "core/clock.h"

#include <chrono>
#include <limits>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace flopsx::clock {
namespace {

bool has_invariant_counter() {
#if defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(0x80000007, &eax, &ebx, &ecx, &edx) && (edx & (1u << 8));
#else
  return false;
#endif
}

Tick steady_nanoseconds() {
  const auto elapsed = std::chrono::steady_clock::now().time_since_epoch();
  return static_cast<Tick>(std::chrono::nanoseconds(elapsed).count());
}

struct Reading {
  Tick ticks;
  Tick nanoseconds;
};

// Reads both clocks a few times and keeps the closest pair, since the thread may be descheduled
// between the two reads.
Reading read_both() {
  Reading best{};
  Tick tightest = std::numeric_limits<Tick>::max();
  for (int attempt = 0; attempt < 5; ++attempt) {
    const Tick before = cycles();
    const Tick nanoseconds = steady_nanoseconds();
    const Tick width = between(before, cycles());
    if (width < tightest) {
      tightest = width;
      best = {before + width / 2, nanoseconds};
    }
  }
  return best;
}

}  // namespace

bool uses_cycle_counter = has_invariant_counter();
Tick (*nanoseconds)() = steady_nanoseconds;
static const Reading origin = read_both();

void replace(Tick (*simulated_nanoseconds)()) {
  uses_cycle_counter = !simulated_nanoseconds && has_invariant_counter();
  nanoseconds = simulated_nanoseconds ? simulated_nanoseconds : steady_nanoseconds;
}

double seconds_per_cycle() {
  constexpr Tick kShortestBaseline = 1'000'000;
  Reading latest = read_both();
  while (latest.nanoseconds - origin.nanoseconds < kShortestBaseline) latest = read_both();
  return 1e-9 * static_cast<double>(latest.nanoseconds - origin.nanoseconds) /
         static_cast<double>(latest.ticks - origin.ticks);
}

}  // namespace flopsx::clock

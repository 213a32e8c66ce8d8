// Every total that a row of the table has, declared once. The snapshot has a column for each.
#pragma once

#include "core/counters.h"

namespace flopsx {

enum class Unit { count, ticks, nanoseconds };

// X(counter, field, unit, name in Python). The counter type says how amounts combine, and whether
// the total can be unknown. The totals that every op touches come first, in the cache lines that
// are prefetched.
#define FLOPSX_METRICS(X)                                                            \
  X(Counter, calls, count, "calls")                                                  \
  X(Counter, host_ticks, ticks, "host_seconds")                                      \
  X(WideCounter, bytes, count, "bytes")                                              \
  /* FLOPs other than the two of each multiply-accumulate. */                        \
  X(WideCounter, other_flops, count, "other_flops")                                  \
  X(WideCounter, macs, count, "macs")                                                \
  /* The part of `macs` that a mask removes. */                                      \
  X(WideCounter, masked_macs, count, "masked_macs")                                  \
  X(MeasuredSum, device_nanoseconds, nanoseconds, "device_seconds")                  \
  /* Time in which the stream was idle, waiting for the host. */                     \
  X(Counter, wait_nanoseconds, nanoseconds, "device_wait_seconds")                   \
  /* With events, the time of launches, in which kernels may have run unmeasured. */ \
  X(MeasuredSum, launch_nanoseconds, nanoseconds, "launch_seconds")                  \
  X(MeasuredSum, kernel_nanoseconds, nanoseconds, "kernel_seconds")                  \
  /* The kernel time in which no other row's kernel kept the device busy. */         \
  X(MeasuredSum, busy_nanoseconds, nanoseconds, "busy_seconds")

struct Totals {
#define FLOPSX_FIELD(Type, field, unit, name) Type field;
  FLOPSX_METRICS(FLOPSX_FIELD)
#undef FLOPSX_FIELD
};

// Calls visit(name, unit, pointer to the member of Totals).
template <class Visit>
void for_each_metric(Visit visit) {
#define FLOPSX_VISIT(Type, field, unit, name) visit(name, Unit::unit, &Totals::field);
  FLOPSX_METRICS(FLOPSX_VISIT)
#undef FLOPSX_VISIT
}

}  // namespace flopsx

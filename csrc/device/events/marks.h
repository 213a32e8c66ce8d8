// What the host notes each time that it ends an interval on a stream.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/clock.h"
#include "core/table.h"
#include "device/streams.h"

namespace flopsx {

enum class Interval : std::uint8_t {
  unknown,       // it is charged to nothing
  op,            // an op, or a span
  brief_op,      // an op that has no event, so its kernels are not timed
  collective,    // a span in which the stream communicates, or waits for communication
  code,          // host code between ops, which may have launched kernels directly
  code_or_wait,  // the same, but that code may also have made the stream wait for another
};

struct Mark {
  Interval interval = Interval::unknown;
  Row* row = nullptr;
  Tick began = 0;               // when the host came to the work of `row`
  Row* idle_account = nullptr;  // its code kept the host until then
  std::uint64_t bytes = 0;      // that an op moves, or 0 for a span
  Tick recorded = 0;
  Event event = nullptr;
  // Only the reader uses these two.
  double seconds = 0;     // the stream time since the event before
  double least_lead = 0;  // the event is known to have completed at least this late
};

struct Track;

// What all threads know of one stream. Relaxed throughout: these only steer estimates.
struct StreamState {
  explicit StreamState(std::atomic<std::uint64_t>& most_ops) : most_ops(most_ops) {}

  void count_op() {
    const std::uint64_t count = ops.load(std::memory_order_relaxed) + 1;
    ops.store(count, std::memory_order_relaxed);
    if (count > most_ops.load(std::memory_order_relaxed)) {
      most_ops.store(count, std::memory_order_relaxed);
    }
  }

  // Only what holds up a stream that computes delays the program. Side streams have few ops.
  bool computes() const {
    const std::uint64_t most = most_ops.load(std::memory_order_relaxed);
    return most == 0 || 2 * ops.load(std::memory_order_relaxed) > most;
  }

  std::atomic<const Track*> last_to_mark{nullptr};
  std::atomic<std::uint64_t> ops{0};
  std::atomic<std::uint64_t>& most_ops;  // on any stream of the device
};

}  // namespace flopsx

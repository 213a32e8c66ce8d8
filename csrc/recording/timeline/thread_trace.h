// What one thread did, and when. Each interval's scope gives its enclosing modules and regions, so
// no begin and end events have to be paired up.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/clock.h"
#include "core/journal.h"
#include "core/table.h"

namespace flopsx {

// An interval in the scope of `account`, within the opaque `op` if that is set. Without an account,
// it is one call of the counted `op`.
struct HostWork {
  Tick start;
  Tick end;
  const Row* account;
  const Row* op;
  std::uint64_t thread;
};

class ThreadTrace {
 public:
  // Skips any part of the interval that was already logged at the end of a step.
  [[gnu::noinline]] void note_interval(const Row* account, const Row* op, Tick start, Tick end) {
    start = std::max(start, noted_);
    if (account && start < end) journal.add({start, noted_ = end, account, op, thread});
  }

  [[gnu::noinline]] void note_op(const Row& row, Tick start, Tick end) {
    journal.add({start, end, nullptr, &row, thread});
  }

  std::uint64_t thread = 0;  // the operating system's thread id

 private:
  Tick noted_ = 0;

 public:
  Journal<HostWork> journal;
};

}  // namespace flopsx

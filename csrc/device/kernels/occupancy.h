// Goes through a device's work in time order, to find when the device was busy and why it was idle.
//
// Each busy moment is charged to one row: to computation if any is running, and otherwise to
// communication. So a collective gets only the time in which it did not overlap computation.
#pragma once

#include <cstdint>
#include <queue>
#include <vector>

#include "core/table.h"

namespace flopsx {

class Occupancy {
 public:
  // Records may come this far out of order.
  static constexpr std::size_t kWindow = 1 << 16;

  struct Stretch {
    std::uint64_t start;
    std::uint64_t end;
    std::uint64_t launched;  // when the host's call returned
    Row* row;                // null for work that is not the program's
    Row* collective;
    Row* idle_account;     // is charged the idle time before this work, if the host caused it
    std::uint32_t period;  // work in different periods has unobserved time between it
    bool communicates;

    bool operator>(const Stretch& other) const { return start > other.start; }
  };

  void add(const Stretch& stretch);

  // Charges the work that is still held for sorting. Call it when no earlier record can come.
  void settle();

 private:
  void sweep(const Stretch& stretch);
  void advance(std::uint64_t time);

  std::priority_queue<Stretch, std::vector<Stretch>, std::greater<>> waiting_;
  std::vector<Stretch> communicating_;
  std::uint64_t swept_ = 0;
  std::uint64_t computing_until_ = 0;
  std::uint64_t busy_until_ = 0;
  std::uint32_t period_ = ~0u;
};

}  // namespace flopsx

// A counter that stays exact up to 2^111, at the price of one 64-bit atomic add.
#pragma once

#include <atomic>
#include <cstdint>

namespace flopsx {

__extension__ using Count = unsigned __int128;

// `low_` wraps freely, and each change of its top bit is a carry of 2^63 into `high_`. The lowest
// bit of `high_` mirrors that top bit as of the last carry, so anyone can tell that one is due: a
// reader adds it, and any writer makes it. A thread that is descheduled in between holds up nobody,
// and a snapshot never sees the total fall.
class WideCounter {
 public:
  void add(Count amount) {
    if (amount == 0) return;
    if (amount >> kUnitBits) [[unlikely]] {
      // Relaxed: leaves the mirror bit alone, and publishes no other memory.
      high_.fetch_add(static_cast<std::uint64_t>(amount >> kUnitBits) << 1,
                      std::memory_order_relaxed);
    }
    const std::uint64_t step = static_cast<std::uint64_t>(amount) & (kUnit - 1);
    // Acquire: the add below then comes after every add that this value has carried.
    const std::uint64_t high = high_.load(std::memory_order_acquire);
    // Relaxed: the sum publishes no other memory.
    const std::uint64_t low = low_.fetch_add(step, std::memory_order_relaxed) + step;
    if (is_carry_due(high, low)) [[unlikely]] {
      carry();
    }
  }

  Count load() const {
    for (;;) {
      // Acquire, all three: `low_` is read while `high_` has this one value.
      const std::uint64_t high = high_.load(std::memory_order_acquire);
      const std::uint64_t low = low_.load(std::memory_order_acquire);
      if (high_.load(std::memory_order_acquire) != high) continue;
      return (Count{high >> 1} << kUnitBits) + (low & (kHalf - 1)) +
             (is_carry_due(high, low) ? kHalf : 0);
    }
  }

 private:
  // `high_` counts in these units. Each addition to `low_` is smaller, so a second carry can only
  // fall due if 2^15 threads are all descheduled between their addition and the first carry.
  static constexpr unsigned kUnitBits = 48;
  static constexpr std::uint64_t kUnit = std::uint64_t{1} << kUnitBits;
  static constexpr std::uint64_t kHalf = std::uint64_t{1} << 63;

  static bool is_carry_due(std::uint64_t high, std::uint64_t low) { return (high ^ low >> 63) & 1; }

  [[gnu::noinline]] void carry() {
    // Acquire and release: as in add(). `high_` only grows, so a stale exchange always fails.
    std::uint64_t high = high_.load(std::memory_order_acquire);
    while (is_carry_due(high, low_.load(std::memory_order_acquire)) &&
           !high_.compare_exchange_weak(high, (high ^ 1) + 2 * (kHalf / kUnit),
                                        std::memory_order_acq_rel)) {
    }
  }

  std::atomic<std::uint64_t> low_{0};
  std::atomic<std::uint64_t> high_{0};
};

}  // namespace flopsx

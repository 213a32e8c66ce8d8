// Totals that any thread may add to or read. Relaxed throughout: a total publishes no other memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "core/wide_counter.h"

namespace flopsx {

class Counter {
 public:
  void add(std::uint64_t amount) { value_.fetch_add(amount, std::memory_order_relaxed); }
  std::uint64_t load() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_{0};
};

// A sum that is unknown until something has been added to it, if only zero.
class MeasuredSum {
 public:
  void add(std::uint64_t amount) {
    sum_.add(amount);
    known_.store(true, std::memory_order_relaxed);
  }

  std::optional<std::uint64_t> load() const {
    return known_.load(std::memory_order_relaxed) ? std::optional(sum_.load()) : std::nullopt;
  }

 private:
  Counter sum_;
  std::atomic<bool> known_{false};
};

}  // namespace flopsx

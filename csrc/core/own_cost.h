// Estimates the host time that flopsx itself takes, by timing a sample of its hooks as they run.
// A calibration loop would find the hooks in the cache, where a real program does not have them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/clock.h"
#include "core/counters.h"

namespace flopsx {

// Each thread has its own estimate. Any thread may read `ticks`.
class OwnCost {
 public:
  // Times one hook, from `start` or from now, to the end of the enclosing block. `unseen` is the
  // time that torch spends on calling the hook.
  class Sample {
   public:
    explicit Sample(OwnCost& cost, Tick start = 0, Tick unseen = 0) : owner_(cost) {
      if (--cost.until_sample_ == 0) [[unlikely]] {
        is_timed_ = true;
        cost.until_sample_ = cost.period_;
        start_ = (start ? start : clock::now()) - unseen;
      }
    }

    ~Sample() {
      if (is_timed_) [[unlikely]] {
        owner_.add(clock::between(start_, clock::now()));
      }
    }

    // Counts the time since `start` once, without scaling it up by the sampling period, because
    // that work is rare.
    void leave_out(Tick start) {
      const Tick elapsed = clock::between(start, clock::now());
      owner_.ticks.add(elapsed);
      start_ += elapsed;
    }

    Sample(const Sample&) = delete;
    Sample& operator=(const Sample&) = delete;

   private:
    OwnCost& owner_;
    bool is_timed_ = false;
    Tick start_ = 0;
  };

  Counter ticks;

 private:
  // The period is a prime, so that sampling does not fall in step with a model's layers. The first
  // kAllTimed hooks are all timed.
  static constexpr std::uint32_t kPeriod = 61;
  static constexpr std::uint32_t kAllTimed = 256;
  // A longer sample means that the thread was descheduled, an error that the period would multiply.
  static constexpr Tick kLongestSample = 500'000;

  [[gnu::noinline]] void add(Tick elapsed) {
    ticks.add(std::min(elapsed, kLongestSample) * period_);
    if (period_ == 1 && ++samples_ == kAllTimed) until_sample_ = period_ = kPeriod;
  }

  std::uint32_t until_sample_ = 1;
  std::uint32_t period_ = 1;
  std::uint32_t samples_ = 0;
};

}  // namespace flopsx

// Statistics of any number of steps, in a fixed amount of memory.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/table.h"

namespace flopsx {

struct Slowdown {
  Key key;
  double seconds = 0;
};

struct StepFacts {
  std::uint64_t index = 0;
  double seconds = 0;  // the device's time if `follows_device`, or else the host's
  double host_seconds = 0;
  // Parts of `host_seconds`.
  double loading = 0;
  double collecting = 0;
  double compiling = 0;
  std::optional<double> samples;
  std::optional<double> tokens;
  bool observed = false;
  bool follows_device = false;
  std::optional<Slowdown> device_slowdown;
  // In an unobserved step: flopsx's own time at its start, in which it ended the step before.
  double own_seconds = 0;
  double added_seconds = 0;  // of a pause that turned out to be part of the step
};

struct Step : StepFacts {
  std::vector<float> ticks;  // for each of HostTimes' rows
};

class StepStatistics {
 public:
  static constexpr double kBucketRatio = 1.02;
  static constexpr std::size_t kBuckets = 1800;  // from a nanosecond to a month
  static constexpr std::size_t kStretches = 256;
  static constexpr std::size_t kSlowest = 5;

  struct Stretch {
    std::uint64_t first, steps;
    double sum, min, max;
  };

  // Sums over the steps whose number of samples or tokens is known.
  struct Rate {
    double work = 0;
    double seconds = 0;
  };

  // The steps whose numbers of tokens lie within one factor of four.
  struct Size {
    std::uint64_t steps = 0;
    double tokens = 0, sum = 0, max = 0;
    std::uint64_t slowest = 0;  // the index of the step that took `max`
  };

  double median_seconds() const { return std::pow(kBucketRatio, median_ + 0.5) / 1e9; }

  StepStatistics() { series.reserve(kStretches); }

  static std::size_t bucket_of(double seconds);
  void add(const Step& step);

  // The number of buckets between `bucket` and the bucket of the lower median.
  std::size_t distance_to_median(std::size_t bucket) const {
    return bucket > median_ ? bucket - median_ : median_ - bucket;
  }

  std::uint64_t count = 0;
  std::uint64_t on_device = 0;
  std::size_t last_bucket = 0;
  // These two leave out compile time. `squares` sums the squared distances from the mean.
  double mean = 0;
  double squares = 0;
  Rate samples;
  Rate tokens;
  std::array<Size, 16> sizes{};
  std::vector<Stretch> series;
  std::vector<Step> slowest;  // slowest first
  std::array<std::uint64_t, kBuckets> histogram{};

 private:
  void add_to_histogram(double seconds);
  void add_to_series(const Step& step);
  void add_to_slowest(const Step& step);

  std::uint64_t stretch_steps_ = 1;
  std::size_t median_ = 0;
  std::uint64_t below_median_ = 0;
  double least_slow_ = -1;
};

}  // namespace flopsx

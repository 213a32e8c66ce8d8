#include "recording/steps/step_statistics.h"

#include <algorithm>
#include <cmath>

namespace flopsx {

std::size_t StepStatistics::bucket_of(double seconds) {
  const double bucket = std::log(std::max(1.0, seconds * 1e9)) / std::log(kBucketRatio);
  return static_cast<std::size_t>(std::min<double>(bucket, kBuckets - 1));
}

void StepStatistics::add(const Step& step) {
  ++count;
  on_device += step.follows_device;
  const double seconds = std::max(0.0, step.seconds - step.compiling);
  const double distance = seconds - mean;
  mean += distance / static_cast<double>(count);
  squares += distance * (seconds - mean);
  if (step.samples) samples = {samples.work + *step.samples, samples.seconds + seconds};
  if (step.tokens) tokens = {tokens.work + *step.tokens, tokens.seconds + seconds};
  if (step.tokens && *step.tokens >= 1) {
    Size& size = sizes[std::min<std::size_t>(std::ilogb(*step.tokens) / 2, sizes.size() - 1)];
    if (seconds > size.max) size.max = seconds, size.slowest = step.index;
    ++size.steps, size.tokens += *step.tokens, size.sum += seconds;
  }
  add_to_histogram(step.seconds);
  add_to_series(step);
  if (step.seconds > least_slow_) add_to_slowest(step);
}

void StepStatistics::add_to_histogram(double seconds) {
  last_bucket = bucket_of(seconds);
  ++histogram[last_bucket];
  if (count == 1) median_ = last_bucket;
  below_median_ += last_bucket < median_;
  const std::uint64_t rank = (count - 1) / 2;
  while (below_median_ > rank) below_median_ -= histogram[--median_];
  while (below_median_ + histogram[median_] <= rank) below_median_ += histogram[median_++];
}

void StepStatistics::add_to_series(const Step& step) {
  const auto joined = [](const Stretch& a, const Stretch& b) {
    return Stretch{a.first, a.steps + b.steps, a.sum + b.sum, std::min(a.min, b.min),
                   std::max(a.max, b.max)};
  };
  const Stretch alone{step.index, 1, step.seconds, step.seconds, step.seconds};
  if (!series.empty() && series.back().steps < stretch_steps_) {
    series.back() = joined(series.back(), alone);
    return;
  }
  if (series.size() == kStretches) {
    for (std::size_t each = 0; each < kStretches / 2; ++each) {
      series[each] = joined(series[2 * each], series[2 * each + 1]);
    }
    series.resize(kStretches / 2);
    stretch_steps_ *= 2;
  }
  series.push_back(alone);
}

void StepStatistics::add_to_slowest(const Step& step) {
  if (slowest.size() < kSlowest) slowest.emplace_back();
  slowest.back() = step;  // reuses the memory of the step that drops out
  const auto place =
      std::ranges::find_if(slowest.begin(), slowest.end() - 1,
                           [&](const Step& each) { return each.seconds < step.seconds; });
  std::rotate(place, slowest.end() - 1, slowest.end());
  if (slowest.size() == kSlowest) least_slow_ = slowest.back().seconds;
}

}  // namespace flopsx

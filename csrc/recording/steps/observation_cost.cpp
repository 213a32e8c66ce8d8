#include "recording/steps/observation_cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace flopsx {
namespace {

constexpr std::size_t kPairsPerUpdate = 8, kMostPairs = 512;
// This share of the pairs is left out at each end, since a stall may hit either step.
constexpr double kTrimmed = 0.2;
constexpr double kLargestFixedShare = 0.02, kStepsAveraged = 32;

}  // namespace

void ObservationCost::add(const StepFacts& step) {
  const bool is_usable = step.seconds > 0 && step.compiling == 0;
  const auto before = std::exchange(unobserved_, std::nullopt);
  if (!is_usable) return;
  if (!step.observed) {
    const double share = std::min(step.own_seconds / step.seconds, kLargestFixedShare);
    if (before) fixed_share_ += (share - fixed_share_) / kStepsAveraged;
    unobserved_ = step;
    return;
  }
  if (!before || before->follows_device != step.follows_device) return;
  const double plain = before->seconds - (before->follows_device ? 0 : before->own_seconds);
  if (plain <= 0) return;
  ratios_.resize(std::min<std::size_t>(pairs_ + 1, kMostPairs));
  ratios_[pairs_++ % kMostPairs] = static_cast<float>(std::log(step.seconds / plain));
  if (pairs_ % kPairsPerUpdate == 0) update();
}

// The error of a trimmed mean follows from the variance of the values, with those that were trimmed
// moved to the nearest kept value.
void ObservationCost::update() {
  sorted_ = ratios_;
  std::ranges::sort(sorted_);
  const auto count = static_cast<double>(sorted_.size());
  const auto trimmed = static_cast<std::ptrdiff_t>(kTrimmed * count);
  const auto first = sorted_.begin() + trimmed, last = sorted_.end() - trimmed;
  const auto kept = static_cast<double>(last - first);
  const double mean = std::accumulate(first, last, 0.0) / kept;
  double squares = 0;
  for (const float ratio : sorted_)
    squares += std::pow(std::clamp(ratio, *first, last[-1]) - mean, 2);
  estimate_ = {mean, std::sqrt(squares / (kept * (kept - 1)))};
}

}  // namespace flopsx

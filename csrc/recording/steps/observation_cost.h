// Measures how much longer an observed step takes than the unobserved one just before it.
#pragma once

#include <optional>
#include <vector>

#include "recording/steps/step_statistics.h"

namespace flopsx {

class ObservationCost {
 public:
  // The logarithm of the slowdown, and its standard error.
  struct Estimate {
    double mean;
    double error;
  };

  void add(const StepFacts& step);
  const std::optional<Estimate>& estimate() const { return estimate_; }

  // The part of an unobserved step that flopsx takes all the same, to end it.
  double fixed_share() const { return fixed_share_; }

 private:
  void update();

  std::optional<StepFacts> unobserved_;
  std::vector<float> ratios_;  // a ring of the latest pairs
  std::vector<float> sorted_;
  std::uint64_t pairs_ = 0;
  double fixed_share_ = 0;
  std::optional<Estimate> estimate_;
};

}  // namespace flopsx

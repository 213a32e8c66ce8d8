// Keeps enough of a series of vectors to find, later, the largest sum over any set of their
// indices.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace flopsx {

// A sample that is nowhere larger than another is dropped, so a steady loop keeps only one. Past
// kMost samples, the smallest is dropped too. The maxima of each index and of the total then stay
// exact, but other sums can be too low.
class LargestSamples {
 public:
  using Sample = std::vector<std::int64_t>;
  static constexpr std::size_t kMost = 32;

  // `sample` must be at least as long as the earlier samples.
  void add(const Sample& sample) {
    largest_.resize(sample.size());
    for (Sample& kept : kept_) {
      kept.resize(sample.size());
      if (covers(kept, sample)) return;
    }
    std::ranges::transform(largest_, sample, largest_.begin(), std::ranges::max);
    std::erase_if(kept_, [&](const Sample& kept) { return covers(sample, kept); });
    kept_.push_back(sample);
    if (kept_.size() > kMost) kept_.erase(std::ranges::min_element(kept_, {}, sum));
  }

  const std::vector<Sample>& kept() const { return kept_; }
  const Sample& largest() const { return largest_; }  // the maximum at each index

 private:
  static bool covers(const Sample& a, const Sample& b) {
    return std::ranges::equal(a, b, std::greater_equal{});
  }
  static std::int64_t sum(const Sample& sample) {
    return std::reduce(sample.begin(), sample.end());
  }

  std::vector<Sample> kept_;
  Sample largest_;
};

}  // namespace flopsx

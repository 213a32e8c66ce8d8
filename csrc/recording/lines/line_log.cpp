#include "recording/lines/line_log.h"

#include <algorithm>
#include <chrono>

namespace flopsx {
namespace {

constexpr std::size_t kLatestEntries = 4096, kSlowestSteps = 32;

double steady_seconds() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double>(now).count();
}

}  // namespace

void LineLog::Amounts::operator+=(const Amounts& other) {
  seconds += other.seconds;
  all_seconds += other.all_seconds;
  host_reads += other.host_reads;
  device_reads += other.device_reads;
}

void LineLog::name_row(Row& row, std::uint64_t size) const {
  // Only a call of twice the size is worth another look at the stack.
  if (size / 2 + 1 <= row.line_size.load(std::memory_order_relaxed)) return;
  row.line_size.store(size + 1, std::memory_order_relaxed);
  row.line.store(here().line, std::memory_order_relaxed);
}

void LineLog::add(Place place, const Amounts& amounts) {
  if (!is_running_ || place.line == kNoLine) return;
  const std::lock_guard lock(mutex_);
  if (!amounts.all_seconds && !latest_.empty() && latest_.back().place == place) {
    return latest_.back().amounts += amounts;
  }
  if (latest_.size() == kLatestEntries) {
    // A long wait is one line, whose samples must stay where drop() finds them.
    const auto kept = std::find_if(latest_.rbegin(), latest_.rend(),
                                   [&](const Entry& each) { return each.place != place; });
    for (auto each = latest_.begin(); each != kept.base(); ++each) {
      earlier_[each->place] += each->amounts;
    }
    Entry joined{place, {}, latest_.back().time};
    for (auto each = kept.base(); each != latest_.end(); ++each) joined.amounts += each->amounts;
    latest_.assign(1, joined);
  }
  latest_.push_back({place, amounts, steady_seconds()});
}

void LineLog::drop(std::optional<double> seconds) {
  const std::lock_guard lock(mutex_);
  if (!seconds) earlier_.clear();
  const double since = seconds ? steady_seconds() - *seconds : 0;
  while (!latest_.empty() && latest_.back().time > since) latest_.pop_back();
}

template <class Visit>
void LineLog::for_open_step(Visit visit) const {
  for (const auto& [place, amounts] : earlier_) visit(place, amounts);
  for (const Entry& each : latest_) visit(each.place, each.amounts);
}

void LineLog::end_step(std::uint64_t index, double seconds, bool observed) {
  const std::lock_guard lock(mutex_);
  ++steps_;
  const auto fastest = std::ranges::min_element(slowest_, {}, &Step::seconds);
  Step* kept = slowest_.size() < kSlowestSteps ? &slowest_.emplace_back()
               : seconds > fastest->seconds    ? &*fastest
                                               : nullptr;
  if (kept) *kept = {index, seconds, {}};
  for_open_step([&](const Place& place, const Amounts& amounts) {
    if (observed) totals_[place] += amounts;
    in_all_steps_[place.line] += amounts.all_seconds;
    if (kept) kept->lines[place.line] += amounts.all_seconds;
  });
  latest_.clear();
  earlier_.clear();
}

LineLog::Totals LineLog::totals(bool with_open_step) const {
  const std::lock_guard lock(mutex_);
  Totals all = totals_;
  if (with_open_step) {
    for_open_step([&](const Place& place, const Amounts& amounts) { all[place] += amounts; });
  }
  return all;
}

std::vector<LineLog::Excess> LineLog::excesses() const {
  const std::lock_guard lock(mutex_);
  std::vector<Excess> found;
  const auto others = static_cast<double>(std::max<std::uint64_t>(steps_, 2) - 1);
  for (const Step& step : slowest_) {
    Excess largest{step.index, kNoLine, 0};
    for (const auto& [line, seconds] : step.lines) {
      const double excess = seconds - (in_all_steps_.at(line) - seconds) / others;
      if (excess > largest.seconds) largest = {step.index, line, excess};
    }
    if (largest.line != kNoLine) found.push_back(largest);
  }
  return found;
}

}  // namespace flopsx

#include "recording/steps/row_watch.h"

#include <algorithm>
#include <utility>

namespace flopsx {

void HostTimes::read(const Table& table, std::vector<float>& ticks) {
  catch_up(table,
           [](const Key& key) { return key.op == kNoOp || key.accuracy == Accuracy::collective; });
  ticks.resize(rows_.size());
  float* gain = ticks.data();
  for (Watched& each : rows_) {
    const std::uint64_t now = each.row->host_ticks.load();
    *gain++ = static_cast<float>(static_cast<std::int64_t>(now - std::exchange(each.seen, now)));
  }
}

void HostTimes::peek(const Table& table, std::vector<float>& ticks) {
  const std::vector<Watched> before = rows_;
  read(table, ticks);
  for (std::size_t index = 0; index < rows_.size(); ++index) {
    rows_[index].seen = index < before.size() ? before[index].seen : 0;
  }
}

std::optional<Slowdown> DeviceTimes::largest_slowdown(const Table& table, std::uint64_t finished) {
  catch_up(table, [](const Key&) { return true; });
  // The + 1 allows for a step that is partly done. Until a step has finished, there is no baseline.
  const double usual_share =
      steps_ ? static_cast<double>(finished + 1) / static_cast<double>(steps_) : 0;
  const bool can_tell = steps_ || finished <= 1;
  steps_ += finished;
  std::optional<Slowdown> largest;
  for (std::size_t index = 0; index < rows_.size(); ++index) {
    Watched& each = rows_[index];
    const std::uint64_t now = each.row->device_nanoseconds.load().value_or(0);
    const auto before = static_cast<double>(std::exchange(each.seen, now));
    const double seconds = (static_cast<double>(now) - before * (1 + usual_share)) / 1e9;
    if (can_tell && seconds > (largest ? largest->seconds : 0)) largest = {keys_[index], seconds};
  }
  return largest;
}

}  // namespace flopsx

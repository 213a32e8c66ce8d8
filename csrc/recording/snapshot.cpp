#include "recording/snapshot.h"

#include <algorithm>
#include <cmath>

namespace flopsx {
namespace {

// Rounds every time to a multiple of one power of two, about 2^-51 of their sum. Any sum of them
// is then exact in floating point, in any order: own times add up to the total with no remainder.
// For the first hour that power stays 2^-40, so the times of windows add up exactly too.
void round_to_common_grid(std::vector<std::optional<double>>& times) {
  double sum = 0;
  for (const auto& seconds : times) sum += seconds.value_or(0);
  if (sum == 0) return;
  const double grid = std::ldexp(1.0, std::min(40, 51 - std::ilogb(sum)));
  for (auto& seconds : times) {
    if (seconds) seconds = std::round(*seconds * grid) / grid;
  }
}

// Whether a row has no data. A MeasuredSum that is known counts as data even if it is zero.
bool is_blank(const Row& row) {
  bool blank = true;
  for_each_metric([&](auto, Unit, auto field) { blank = blank && !(row.*field).load(); });
  return blank;
}

}  // namespace

Snapshot::Snapshot(const Recording& recording) {
  recording.repeats.settle();
  const double seconds_per_tick = recording.seconds_per_tick;
  std::vector<std::pair<std::uint64_t, const Row*>> rows;
  recording.table.for_each([&](const Key& key, const Row& row) {
    if (!is_blank(row)) rows.emplace_back(key.pack(), &row);
  });
  std::ranges::stable_sort(rows, {}, [](const auto& keyed) { return keyed.first; });
  labels.reserve(rows.size());
  for (const auto& [key, row] : rows)
    labels.push_back(
        {Key::unpack(key), row->shapes, row->sequence.load(std::memory_order_relaxed)});

  for_each_metric([&](std::string_view name, Unit unit, auto field) {
    std::vector<std::optional<Count>> amounts;
    amounts.reserve(rows.size());
    for (const auto& [key, row] : rows) amounts.emplace_back((row->*field).load());
    if (unit == Unit::count) return counts.push_back({name, std::move(amounts)});

    std::vector<std::optional<double>> seconds(rows.size());
    for (std::size_t index = 0; index < rows.size(); ++index) {
      if (!amounts[index]) continue;
      const auto amount = static_cast<double>(static_cast<std::uint64_t>(*amounts[index]));
      seconds[index] = unit == Unit::ticks ? amount * seconds_per_tick : amount / 1e9;
    }
    round_to_common_grid(seconds);
    times.push_back({name, std::move(seconds)});
  });

  // Scopes are read after the rows, so that every scope that a row names is included. The walk can
  // miss a parent that is inserted meanwhile, but no row above refers to it or to its child.
  recording.scopes.for_each(
      [&](ScopeId id, ScopeId parent, Site site) { scopes.push_back({id, parent, site}); });
  std::ranges::sort(scopes, {}, &Scope::id);
}

}  // namespace flopsx

// The time and the reads of values that each line of the program has had.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "core/table.h"

namespace flopsx {

using LineId = std::uint32_t;
inline constexpr LineId kNoLine = 0;

// What a Python stack says about the work that it is doing.
struct Caller {
  LineId line = kNoLine;
  bool is_in_library_work = false;  // in flopsx, in generated code or in autograd's engine
  bool keeps_to_host = false;       // in a loader or an optimizer, whose CPU tensors stay there
};

class LineLog {
 public:
  struct Place {
    LineId line = kNoLine;
    ScopeId scope = kOutside;
    auto operator<=>(const Place&) const = default;
  };

  struct Amounts {
    double seconds = 0;  // outside ops
    double all_seconds = 0;
    std::uint64_t host_reads = 0;
    std::uint64_t device_reads = 0;
    void operator+=(const Amounts& other);
  };

  using Totals = std::map<Place, Amounts>;

  // The line that a slow step spent the most time on, beyond what a step usually does.
  struct Excess {
    std::uint64_t step;
    LineId line;
    double seconds;
  };

  explicit LineLog(std::function<Caller()> here) : here(std::move(here)) {}

  // Notes the calling thread's line in an op's row. Of unlike calls, the largest names the row.
  void name_row(Row& row, std::uint64_t size) const;
  // Nothing is added while the steps' clock is paused.
  void add(Place place, const Amounts& amounts);

  void set_running(bool on) { is_running_ = on; }
  bool is_running() const { return is_running_; }
  // Takes the last `seconds`, or all of it, out of the open step.
  void drop(std::optional<double> seconds);
  void end_step(std::uint64_t index, double seconds, bool observed);
  std::uint64_t steps() const { return steps_; }

  // The totals of the observed steps.
  Totals totals(bool with_open_step) const;
  std::vector<Excess> excesses() const;

  const std::function<Caller()> here;

 private:
  struct Entry {
    Place place;
    Amounts amounts;
    double time;
  };

  struct Step {
    std::uint64_t index;
    double seconds;
    std::map<LineId, double> lines;
  };

  template <class Visit>
  void for_open_step(Visit visit) const;

  mutable std::mutex mutex_;
  std::atomic<bool> is_running_{false};
  std::atomic<std::uint64_t> steps_{0};
  std::vector<Entry> latest_;  // of the open step, which may yet drop them
  Totals earlier_;             // the rest of the open step
  Totals totals_;
  std::map<LineId, double> in_all_steps_;
  std::vector<Step> slowest_;
};

}  // namespace flopsx

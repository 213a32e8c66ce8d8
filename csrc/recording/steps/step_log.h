// The time of every step, and what the slowest of them did. One thread at a time may use it.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "recording/recording.h"
#include "recording/steps/device_laps.h"
#include "recording/steps/observation_cost.h"
#include "recording/steps/row_watch.h"
#include "recording/steps/step_statistics.h"

namespace flopsx {

class StepLog {
 public:
  // A copy of the log, which later steps do not change. `usual` is the observed step nearest to the
  // median.
  struct Reading {
    StepStatistics statistics;
    Step usual;
    std::vector<Key> keys;  // the row of each entry in a step's `ticks`
    double seconds_per_tick;
    // For a reading of all steps: the first step, which may be a warm-up, and the others.
    std::optional<Step> first = {};
    std::optional<StepStatistics> later = {};
  };

  // Each reader gets the steps that ended since its last read().
  static constexpr std::size_t kReaders = 2;

  // The first `skip` steps are left out. With `shares_first_event`, the log starts from the time
  // source's first event, and records none of its own until a step has ended. A profile without
  // steps then costs the device nothing.
  StepLog(std::shared_ptr<Recording> recording, EventDevice& device, std::uint64_t skip,
          bool shares_first_event);

  DeviceLaps& laps() { return laps_; }
  double usual_seconds() const { return all_.count ? all_.median_seconds() : 0; }
  const ObservationCost& cost() const { return cost_; }

  void resume();
  void pause();
  // Discards the open step's time so far, and starts the step again.
  void restart();
  // Takes an idle time out of the device's time for the open step.
  void drop_device_time(double seconds) { idle_ += seconds; }
  // Takes the last `seconds` of the open step, or all of it, out of the source lines.
  void drop_lines(std::optional<double> seconds) {
    if (recording_->lines) recording_->lines->drop(seconds);
  }
  void note_collection(bool begins);
  // The time spent on garbage collection in observed steps.
  double garbage_seconds(bool open_step_counts) const {
    return collected_ + open_step_counts * collecting_;
  }

  // The caller fills in all of `facts` except the device's time and the garbage collector's.
  void end_step(const StepFacts& facts);
  // Adds a step that ran concurrently with the open step.
  void add(const StepFacts& facts) { file(Step{facts}); }

  // Adds the seconds of a pause to one of the first kEarlySteps steps, while there are no more.
  static constexpr std::size_t kEarlySteps = 4;
  void extend(std::uint64_t index, double seconds);

  // Takes in the steps that the device has finished. It never waits.
  void collect();

  // `open`, if given, is counted as a last step in this reading only.
  Reading read(std::optional<std::size_t> reader, const std::optional<StepFacts>& open);

 private:
  void mark(DeviceLaps::Lap lap);
  void file(const Step& step);

  const std::shared_ptr<Recording> recording_;
  const std::uint64_t skip_;
  bool shares_first_event_;
  bool is_running_ = false;
  bool has_paused_ = false;
  double idle_ = 0;
  double collected_ = 0;
  double collecting_ = 0;
  Tick collection_began_ = 0;
  std::optional<std::size_t> usual_bucket_;
  HostTimes host_times_;
  Step latest_;
  std::deque<Step> pending_;  // steps that the device has yet to finish
  std::array<std::unique_ptr<StepStatistics>, kReaders> unread_;
  DeviceLaps laps_;
  DeviceLaps::Times finished_;
  DeviceTimes device_times_;
  std::optional<Slowdown> device_slowdown_;
  Step usual_;
  ObservationCost cost_;
  StepStatistics all_;
  StepStatistics later_;  // all but the first
  std::vector<Step> early_;
};

}  // namespace flopsx

#include "recording/steps/step_log.h"

#include <algorithm>
#include <utility>

namespace flopsx {

using Lap = DeviceLaps::Lap;

StepLog::StepLog(std::shared_ptr<Recording> recording, EventDevice& device, std::uint64_t skip,
                 bool shares_first_event)
    : recording_(std::move(recording)),
      skip_(skip),
      shares_first_event_(shares_first_event),
      laps_(device, recording_->device_status) {}

void StepLog::mark(Lap lap) {
  if (laps_.is_in_use() && !shares_first_event_) return laps_.mark(lap);
  has_paused_ = lap == Lap::part || (has_paused_ && lap != Lap::dropped);
}

void StepLog::resume() {
  if (recording_->lines) recording_->lines->set_running(true);
  if (!std::exchange(is_running_, true)) mark(Lap::paused);
}

void StepLog::pause() {
  if (recording_->lines) recording_->lines->set_running(false);
  if (std::exchange(is_running_, false)) mark(Lap::part);
}

void StepLog::restart() {
  collecting_ = idle_ = 0;
  drop_lines(std::nullopt);
  mark(Lap::dropped);
}

void StepLog::note_collection(bool begins) {
  const Tick now = clock::now();
  if (!begins && is_running_ && collection_began_) {
    collecting_ +=
        static_cast<double>(clock::between(collection_began_, now)) * recording_->seconds_per_tick;
  }
  collection_began_ = begins ? now : 0;
}

void StepLog::end_step(const StepFacts& facts) {
  if (recording_->lines) recording_->lines->end_step(facts.index, facts.seconds, facts.observed);
  static_cast<StepFacts&>(latest_) = facts;
  latest_.collecting = std::exchange(collecting_, 0);
  const double idle = std::exchange(idle_, 0);
  collected_ += facts.observed * latest_.collecting;
  facts.observed ? host_times_.read(recording_->table, latest_.ticks) : latest_.ticks.clear();
  const bool shares_event = std::exchange(shares_first_event_, false);
  const bool has_paused = std::exchange(has_paused_, false);
  if (!laps_.is_in_use() && pending_.empty()) return file(latest_);

  if (has_paused) laps_.lose_track();
  if (shares_event) laps_.begin_at(recording_->source().first_event());
  // `seconds` becomes the device's time. A shared first event misses the time before the first op,
  // so the host's time then stays as a lower bound.
  latest_.seconds = shares_event || idle > 0 ? facts.seconds : 0;
  latest_.added_seconds = -idle;
  laps_.mark(is_running_ ? Lap::last_part : Lap::paused_at_end);
  pending_.push_back(latest_);
  // The observed step has shown that the program does not work on the device after all.
  if (facts.observed && recording_->device_status.device_type() == 0) laps_.expect(0);
  collect();
}

void StepLog::extend(std::uint64_t index, double seconds) {
  const auto lengthen = [&](Step& step) {
    if (step.index != index) return;
    step.seconds += seconds;
    step.host_seconds += seconds;
    step.added_seconds += seconds;
  };
  std::ranges::for_each(pending_, lengthen);
  if (all_.count > early_.size()) return;
  std::ranges::for_each(early_, lengthen);
  all_ = later_ = StepStatistics();
  for (const Step& step : early_) {
    if (all_.count) later_.add(step);
    all_.add(step);
  }
}

void StepLog::collect() {
  finished_.clear();
  laps_.collect(finished_);
  if (pending_.empty()) return;
  const bool uses_device = recording_->device_status.device_type() != 0;
  const auto is_observed = [](const Step& step) { return step.observed; };
  std::optional<Slowdown> newest;
  if (uses_device && std::ranges::any_of(pending_, is_observed)) {
    recording_->source().collect();
    const auto observed =
        std::count_if(pending_.begin(), pending_.begin() + std::ssize(finished_), is_observed);
    newest = device_times_.largest_slowdown(recording_->table, observed);
    if (newest && (!device_slowdown_ || newest->seconds > device_slowdown_->seconds))
      device_slowdown_ = newest;
  }
  if (finished_.empty()) return;

  const auto slowest = std::ranges::max_element(finished_);
  for (auto seconds = finished_.begin(); seconds != finished_.end(); ++seconds) {
    Step& step = pending_.front();
    step.follows_device = *seconds && (uses_device || !step.observed);
    step.seconds = step.follows_device ? std::max(step.seconds, **seconds + step.added_seconds)
                                       : step.host_seconds;
    if (seconds == slowest) step.device_slowdown = device_slowdown_;
    file(step);
    pending_.pop_front();
  }
  device_slowdown_ = newest;  // the slowdown may belong to a step that is still running
}

void StepLog::file(const Step& step) {
  if (step.index < skip_) return;
  if (all_.count < kEarlySteps) early_.push_back(step);
  if (all_.count) later_.add(step);
  all_.add(step);
  cost_.add(step);
  for (const auto& unread : unread_) {
    if (unread) unread->add(step);
  }
  if (!step.observed) return;
  const std::size_t distance = all_.distance_to_median(all_.last_bucket);
  if (!usual_bucket_ || distance < all_.distance_to_median(*usual_bucket_)) {
    usual_ = step;
    usual_bucket_ = all_.last_bucket;
  }
}

StepLog::Reading StepLog::read(std::optional<std::size_t> reader,
                               const std::optional<StepFacts>& open) {
  collect();
  auto* unread = reader ? &unread_.at(*reader) : nullptr;
  Reading reading{unread && *unread ? **unread : all_, usual_, {}, recording_->seconds_per_tick};
  if (unread) *unread = std::make_unique<StepStatistics>();
  if (!reader && !early_.empty()) {
    reading.first = early_.front();
    reading.later = later_;
  }
  if (open && open->index >= skip_) {
    Step step{*open};
    step.collecting = collecting_;
    if (const auto seconds = is_running_ ? std::nullopt : laps_.open_seconds()) {
      step.seconds = *seconds;
      step.follows_device = true;
    }
    if (step.observed) host_times_.peek(recording_->table, step.ticks);
    reading.statistics.add(step);
    if (reading.later) reading.later->add(step);
    if (reading.statistics.count == 2 && step.seconds < usual_.seconds) reading.usual = step;
  }
  reading.keys = host_times_.keys();
  return reading;
}

}  // namespace flopsx

// Keeps the work of the last steps and of the slowest steps. Unless a method says otherwise, only
// one thread at a time may call it.
//
// Threads and devices write to journals, which are emptied at each step boundary. A discarded step
// hands its storage to the next, so nothing is allocated once the largest step has been seen.
#pragma once

#include <cstdint>
#include <vector>

#include "core/insert_only_map.h"
#include "device/stream_work.h"
#include "recording/timeline/thread_trace.h"

namespace flopsx {

// The same moment, on the host's clock and on that of the source of device times.
struct Instant {
  Tick host = 0;
  std::uint64_t device = 0;
};

struct TracedStep {
  static constexpr std::size_t kMostWork = Journal<HostWork>::kCapacity;  // of each kind

  void start_over(Instant now);
  void absorb(const TracedStep& later);
  void add(const HostWork* first, const HostWork* last);
  void add(const StreamWork& work);
  bool began_before(const StreamWork& work) const;
  bool has_launched(const StreamWork& work) const;

  // When `work` began, in seconds after the step did.
  double offset_of(const StreamWork& work, double seconds_per_tick) const;
  // The host's time, or that of the device if it is longer.
  double longest_seconds(double seconds_per_tick) const;
  std::size_t bytes() const;

  std::int64_t index = 0;
  double seconds = 0;
  Instant start, end;
  std::uint64_t dropped = 0;
  std::vector<HostWork> on_host;
  std::vector<StreamWork> on_streams;
};

class Timeline {
 public:
  // Device times arrive late, so a step is kept for this many more steps before it is ranked.
  static constexpr std::size_t kLateSteps = 4;
  // Past this size, the oldest of the last steps are discarded early.
  static constexpr std::size_t kMostBytes = 96 << 20;

  Timeline(std::size_t last, std::size_t slowest);

  // Returns the calling thread's trace. It is safe to call at any time.
  ThreadTrace& trace_for(std::uint32_t thread_index);

  // Saves `now` as a possible end of the open step.
  void mark(Instant now);
  // Ends the open step at the last mark, and keeps it. If `index` is that of the previous step, the
  // work is appended to that step.
  void keep(std::int64_t index, double seconds);
  // Discards the open step's work so far, and starts the step again.
  void restart(Instant now);
  // Ends the open step at the last mark, and discards it because it was not observed.
  void skip() { marked_.start_over(open_.start); }

  // Moves the journals' entries to the steps that they belong to.
  void collect();
  void collect_streams();
  // Discards the host work since the last collect(), which is part of no step.
  void leave_out(Instant now);

  struct Kept {
    const TracedStep* step;
    bool is_slowest;
  };
  // The kept steps, oldest first. `open`, if given, is included as the latest step.
  std::vector<Kept> kept(const TracedStep* open) const;
  TracedStep open_step(Instant now) const;
  bool has_cut_steps() const { return has_cut_steps_; }

  WorkJournals stream_journals{4};

 private:
  TracedStep& recent(std::size_t age) {
    return ring_[(newest_ + ring_.size() - age) % ring_.size()];
  }
  void place(const StreamWork& work);
  void discard_oldest();

  const std::size_t last_;
  const double seconds_per_tick_ = clock::seconds_per_tick();
  InsertOnlyMap<ThreadTrace> traces_{4};
  TracedStep marked_;  // the open step, up to its last mark
  TracedStep open_;    // the open step, since its last mark
  std::vector<TracedStep> ring_;
  std::size_t newest_ = 0;
  std::size_t count_ = 0;
  std::size_t ring_bytes_ = 0;
  bool has_cut_steps_ = false;
  // The slowest steps that have left the ring; unused entries have 0 seconds.
  std::vector<TracedStep> slowest_;
};

}  // namespace flopsx

// Everything that one profile gathers, and the per-thread state through which threads write to it.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>

#include "core/scope_tree.h"
#include "core/table.h"
#include "device/device_status.h"
#include "device/time_source.h"
#include "recording/backward_threads.h"
#include "recording/collective_log.h"
#include "recording/lines/line_log.h"
#include "recording/range_names.h"
#include "recording/repeats.h"
#include "recording/thread_recording.h"
#include "recording/timeline/timeline.h"
#include "recording/weights/gradient_ledger.h"
#include "recording/weights/weight_owners.h"

namespace flopsx {

class Recording {
 public:
  // This many finished threads' recordings are kept, for their autograd nodes, before any is
  // reused.
  static constexpr std::size_t kRetiredThreads = 256;

  template <class MakeSource>
  Recording(bool counts_ops, Streams& streams, MakeSource make_source)
      : counts_ops(counts_ops), streams_(streams), source_(make_source(device_status, table)) {}

  // Each thread calls these two once, so they may take a lock.
  ThreadRecording& join(std::uint64_t thread);
  void leave(ThreadRecording& thread_recording);

  [[gnu::noinline]] const ThreadRecording* thread_of(std::uint64_t thread) const;
  bool has_reused_threads() const { return reused_.load(std::memory_order_relaxed); }
  void end_step() const;
  // The time since any thread last finished a module call, a backward node or an optimizer's step.
  double idle_seconds() const;
  Tick last_work() const;
  // The op or collective that some thread is in, in an observed step.
  std::optional<Key> running_op() const;

  // Turns the timeline on. Call it before any thread has joined.
  Timeline& keep_timeline(std::size_t last, std::size_t slowest);

  TimeSource& source() const { return *source_; }

  // Threads that take part in a graph capture, as autograd's do, join the latest capture.
  std::shared_ptr<CapturedGraph> begin_capture(const StreamId& stream, const Launcher& origin,
                                               bool follows_nodes);
  std::shared_ptr<CapturedGraph> latest_capture();
  const GraphNodes* keep(const GraphNodes& nodes);

  const bool counts_ops;
  // Fixed, so that the difference of two snapshots is exact.
  const double seconds_per_tick = clock::seconds_per_tick();
  Table table;  // the rows of ops are only complete after repeats.settle()
  Repeats repeats;
  ScopeTree scopes;
  WeightOwners weights;
  ParameterShapes parameter_shapes;
  DeviceStatus device_status;
  GradientLedger gradients;
  RangeNames range_names;
  Counter optimizer_steps;
  Counter boxed_calls;

  // What was seen but could not be counted or placed.
  Counter forgotten_nodes;
  Counter captured_ops;
  Counter fake_ops;
  Counter unknown_masks;

  BackwardThreads backward;
  CollectiveLog collectives;
  std::unique_ptr<LineLog> lines;  // only for source lines, and set before any thread has joined
  std::atomic<bool> may_have_forks{false};

 private:
  Streams& streams_;
  std::weak_ptr<CapturedGraph> latest_capture_;
  std::deque<GraphNodes> graph_nodes_;  // kept for kernel records that have yet to arrive
  std::unique_ptr<Timeline> timeline_;  // outlives the source, which writes to it
  const std::unique_ptr<TimeSource> source_;
  InsertOnlyMap<ThreadRecording> threads_{4};  // by index
  std::atomic<bool> reused_{false};
  std::mutex mutex_;
  std::uint32_t thread_count_ = 0;
  std::deque<ThreadRecording*> retired_;  // threads without autograd nodes first, then oldest first
};

}  // namespace flopsx

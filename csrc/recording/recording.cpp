#include "recording/recording.h"

#include <algorithm>

namespace flopsx {

ThreadRecording& Recording::join(std::uint64_t thread) {
  const std::lock_guard lock(mutex_);
  // A thread that comes back to a resumed recording gets its old log, with its autograd nodes.
  const auto own = std::ranges::find(retired_, thread,
                                     [](ThreadRecording* lane) { return lane->thread.load(); });
  if (own != retired_.end()) {
    ThreadRecording& lane = **own;
    retired_.erase(own);
    lane.stack.clear();
    return lane;
  }
  ThreadRecording* lane = retired_.empty() ? nullptr : retired_.front();
  if (lane && (!lane->log.has_nodes() || retired_.size() > kRetiredThreads)) {
    retired_.pop_front();
    if (lane->log.has_nodes()) reused_ = true;
    lane->thread = 0;
    lane->log.clear();
    lane->stack.clear();
  } else {
    lane = &threads_.at({thread_count_, 0}, table, CaptureState(streams_, device_status),
                        source_->timer_for(thread_count_), thread_count_);
    ++thread_count_;
  }
  lane->thread = thread;
  if (timeline_) lane->stack.use(timeline_->trace_for(lane->index));
  return *lane;
}

Timeline& Recording::keep_timeline(std::size_t last, std::size_t slowest) {
  timeline_ = std::make_unique<Timeline>(last, slowest);
  source_->list_work_in(timeline_->stream_journals);
  return *timeline_;
}

void Recording::leave(ThreadRecording& lane) {
  const std::lock_guard lock(mutex_);
  lane.open_regions = kOutside;
  lane.log.has_nodes() ? retired_.push_back(&lane) : retired_.push_front(&lane);
}

const ThreadRecording* Recording::thread_of(std::uint64_t thread) const {
  const ThreadRecording* found = nullptr;
  threads_.for_each([&](const MapKey&, const ThreadRecording& lane) {
    if (lane.thread.load() == thread) found = &lane;
  });
  return found;
}

std::shared_ptr<CapturedGraph> Recording::begin_capture(const StreamId& stream,
                                                        const Launcher& origin,
                                                        bool follows_nodes) {
  auto graph =
      std::make_shared<CapturedGraph>(streams_, device_status, stream, origin, follows_nodes);
  const std::lock_guard lock(mutex_);
  latest_capture_ = graph;
  return graph;
}

std::shared_ptr<CapturedGraph> Recording::latest_capture() {
  const std::lock_guard lock(mutex_);
  return latest_capture_.lock();
}

const GraphNodes* Recording::keep(const GraphNodes& nodes) {
  const std::lock_guard lock(mutex_);
  return nodes.empty() ? nullptr : &graph_nodes_.emplace_back(nodes);
}

void Recording::end_step() const {
  threads_.for_each([](const MapKey&, const ThreadRecording& lane) { lane.log.settle(); });
}

double Recording::own_seconds() const {
  std::uint64_t ticks = 0;
  threads_.for_each(
      [&](const MapKey&, const ThreadRecording& lane) { ticks += lane.own_cost.ticks.load(); });
  return static_cast<double>(ticks) * clock::seconds_per_tick();
}

}  // namespace flopsx

#include "recording/recording.h"

#include <algorithm>

namespace flopsx {

ThreadRecording& Recording::join(std::uint64_t thread) {
  const std::lock_guard lock(mutex_);
  // A thread that comes back to a resumed recording gets its old log, with its autograd nodes.
  const auto own = std::ranges::find(retired_, thread, [](ThreadRecording* thread_recording) {
    return thread_recording->thread.load();
  });
  if (own != retired_.end()) {
    ThreadRecording& thread_recording = **own;
    retired_.erase(own);
    thread_recording.stack.clear();
    return thread_recording;
  }
  ThreadRecording* thread_recording = retired_.empty() ? nullptr : retired_.front();
  if (thread_recording &&
      (!thread_recording->log.has_nodes() || retired_.size() > kRetiredThreads)) {
    retired_.pop_front();
    if (thread_recording->log.has_nodes()) reused_ = true;
    thread_recording->thread = 0;
    thread_recording->log.clear();
    thread_recording->update.set(UpdateWatch::Stage::none);
    thread_recording->stack.clear();
  } else {
    thread_recording =
        &threads_.at({thread_count_, 0}, table, CaptureState(streams_, device_status),
                     source_->timer_for(thread_count_), thread_count_);
    ++thread_count_;
  }
  thread_recording->thread = thread;
  if (timeline_) thread_recording->stack.use(timeline_->trace_for(thread_recording->index));
  return *thread_recording;
}

Timeline& Recording::keep_timeline(std::size_t last, std::size_t slowest) {
  timeline_ = std::make_unique<Timeline>(last, slowest);
  source_->list_work_in(timeline_->stream_journals);
  return *timeline_;
}

void Recording::leave(ThreadRecording& thread_recording) {
  const std::lock_guard lock(mutex_);
  thread_recording.open_regions = kOutside;
  thread_recording.log.has_nodes() ? retired_.push_back(&thread_recording)
                                   : retired_.push_front(&thread_recording);
}

const ThreadRecording* Recording::thread_of(std::uint64_t thread) const {
  const ThreadRecording* found = nullptr;
  threads_.for_each([&](const MapKey&, const ThreadRecording& thread_recording) {
    if (thread_recording.thread.load() == thread) found = &thread_recording;
  });
  return found;
}

std::shared_ptr<CapturedGraph> Recording::begin_capture(const StreamId& stream,
                                                        const Launcher& origin,
                                                        bool follows_nodes) {
  auto graph =
      std::make_shared<CapturedGraph>(streams_, device_status, stream, origin, follows_nodes);
  source_->note_capture();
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
  source_->end_step();
  threads_.for_each([](const MapKey&, const ThreadRecording& thread_recording) {
    thread_recording.log.settle();
    thread_recording.update.interrupt();
  });
}

std::optional<Key> Recording::running_op() const {
  std::optional<Key> found;
  threads_.for_each([&](const MapKey&, const ThreadRecording& thread_recording) {
    if (const std::uint64_t key = thread_recording.running_op.load()) found = Key::unpack(key);
  });
  return found;
}

double Recording::idle_seconds() const {
  return static_cast<double>(clock::between(last_work(), clock::now())) * seconds_per_tick;
}

Tick Recording::last_work() const {
  Tick last = 0;
  threads_.for_each([&](const MapKey&, const ThreadRecording& thread_recording) {
    last = std::max(last, thread_recording.stack.last_work());
  });
  return last;
}

}  // namespace flopsx

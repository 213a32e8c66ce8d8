#include "torch/thread/state.h"

#include <ATen/record_function.h>
#include <pthread.h>

#include <mutex>

#include "torch/memory/accelerators.h"
#include "torch/thread/facts.h"

namespace flopsx {
namespace {

struct Control {
  std::mutex mutex;
  std::shared_ptr<Recording> recording;
  Tick changed = 0;
};

// Never destroyed: other threads may still run ops while the process exits.
Control* control = new Control;

void advance_epoch(bool armed) { observer_epoch = (observer_epoch | 1) + 1 + armed; }

}  // namespace

std::atomic<std::uint32_t> observer_epoch{0};
constinit thread_local ThreadState* ThreadState::instance_ = nullptr;

void flush_thread() {
  if (ThreadRecording* thread_recording = ThreadState::current().thread_recording)
    thread_recording->stack.flush(clock::now());
}

void publish_recording(std::shared_ptr<Recording> recording, bool armed) {
  const std::lock_guard lock(control->mutex);
  control->recording.swap(recording);
  control->changed = clock::now();
  advance_epoch(armed);
}

Recording* published_recording() { return control->recording.get(); }

ThreadState& ThreadState::synchronize() {
  // A key's destructor, unlike a thread_local's, runs again if a later destructor runs an op.
  static const pthread_key_t exit_key = [] {
    pthread_key_t key{};
    pthread_key_create(&key, on_thread_exit);
    pthread_atfork(nullptr, nullptr, on_fork);
    return key;
  }();
  if (!instance_) {
    instance_ = new ThreadState;
    pthread_setspecific(exit_key, instance_);
  }
  ThreadState& state = *instance_;

  std::unique_lock lock(control->mutex);
  state.epoch_ = observer_epoch;
  std::shared_ptr<Recording> recording = control->recording;
  const Tick changed = control->changed;
  lock.unlock();

  // Open frames are kept, since a region that is open when a profile stops may still be open when
  // it starts again.
  const bool keeps_frames =
      !recording && state.thread_recording && !state.thread_recording->stack.empty();
  if (recording != state.recording_ && !keeps_frames) {
    state.leave();
    state.recording_ = std::move(recording);
    if (state.recording_)
      state.thread_recording = &state.recording_->join(at::RecordFunction::currentThreadId());
  }
  if (ThreadRecording* thread_recording = state.thread_recording) {
    thread_recording->stack.use(state.recording_->source().timer_for(thread_recording->index));
    state.armed() ? thread_recording->stack.resume(changed) : thread_recording->stack.pause();
  }
  memory::listen_on_this_thread();
  return state;
}

void ThreadState::leave() {
  if (!thread_recording) return;
  thread_recording->stack.pause();
  thread_recording->stack.join_capture(nullptr);
  thread_recording->log.enter(kOutside, next_node_number());
  recording_->leave(*thread_recording);
  thread_recording = nullptr;
  forward_thread = nullptr;
}

void ThreadState::on_thread_exit(void* pointer) {
  const std::unique_ptr<ThreadState> state(static_cast<ThreadState*>(pointer));
  // A forked child may still have its parent's state under the key.
  if (state.get() != instance_) return;
  instance_ = nullptr;
  state->leave();
}

// The child starts out unobserved. Another thread may have held any lock of the parent's recording
// at the fork, so the child never touches or frees that recording.
void ThreadState::on_fork() {
  control = new Control;
  instance_ = nullptr;
  advance_epoch(false);
}

}  // namespace flopsx

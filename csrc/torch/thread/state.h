// Which recording is running, and each thread's link to it.
#pragma once

#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <cstdint>
#include <memory>

#include "core/arena.h"
#include "recording/recording.h"
#include "torch/backward/nodes.h"

namespace flopsx {

// Makes `recording`, or none, the one that every thread links to at its next op or module call.
void publish_recording(std::shared_ptr<Recording> recording, bool armed);

// The recording that was published last. The caller must hold the GIL.
Recording* published_recording();

// Charges the time that the calling thread has spent so far in the scopes that it is still in.
void flush_thread();

// Changes with each call of publish_recording(), and is odd while armed.
extern std::atomic<std::uint32_t> observer_epoch;

// Relaxed: a thread that sees a new epoch takes the lock before it reads what changed.
inline bool is_armed() { return observer_epoch.load(std::memory_order_relaxed) & 1; }

class ThreadState {
 public:
  [[gnu::always_inline]] static ThreadState& current() {
    ThreadState* state = instance_;
    if (state && state->is_current()) [[likely]] {
      return *state;
    }
    return synchronize();
  }

  // Like current(), without the thread-local look-up. Call it only on this state's own thread.
  ThreadState& updated() { return is_current() ? *this : synchronize(); }

  // Like current(), but returns null instead of synchronizing, for an allocator that may hold a
  // lock.
  static ThreadState* if_observing() {
    ThreadState* state = instance_;
    return state && state->is_current() && state->armed() ? state : nullptr;
  }

  bool is_current() const { return epoch_ == observer_epoch.load(std::memory_order_relaxed); }
  std::uint32_t epoch() const { return epoch_; }
  bool armed() const { return epoch_ & 1; }
  bool observes() const { return armed() && !muted; }
  bool observes_ops() const { return armed() && !in_claimed_op && !muted; }

  // torch's thread-local state, without the look-up.
  bool has_grad_mode() const { return autograd_.get_grad_mode(); }
  bool has_dispatch_mode() const { return dispatch_keys_.included().has(c10::DispatchKey::Python); }

  // Null, like `thread_recording`, while no recording is attached, unless the last left frames
  // open.
  Recording* recording() const { return recording_.get(); }
  std::shared_ptr<Recording> shared_recording() const { return recording_; }
  ThreadRecording* thread_recording = nullptr;

  // An op with a formula is running, so the ops inside it are not counted.
  bool in_claimed_op = false;
  bool in_collective = false;
  bool has_inherited = false;  // this thread has the scope of the thread that forked its work
  unsigned muted = 0;
  unsigned open_calls = 0;    // module calls in progress
  unsigned engine_calls = 0;  // backward passes that this thread has started, and is waiting for

  // The thread that made the last backward node, and the position in that thread's log.
  const ThreadRecording* forward_thread = nullptr;
  SequenceLog::Reader log_reader;
  int newest_task = kNoTask;

  // The nodes that this thread was last seen to run, and the scope of the very last one.
  RecentNodes recent;
  ScopeId recent_scope = kOutside;
  // Under create_graph: the number of the first node that was made after the last op's. An op's
  // node is made before its tap runs.
  std::uint64_t first_unplaced_node = 0;

 private:
  [[gnu::noinline, gnu::cold]] static ThreadState& synchronize();
  static void on_thread_exit(void* state);
  static void on_fork();
  void leave();

  static constinit thread_local ThreadState* instance_;
  std::uint32_t epoch_ = 0;
  const c10::AutogradState& autograd_ = c10::AutogradState::get_tls_state();
  const c10::impl::PODLocalDispatchKeySet& dispatch_keys_ = c10::impl::raw_local_dispatch_key_set;

  // Shared, so that a recording outlives the ops that are in flight when it stops.
  std::shared_ptr<Recording> recording_;

 public:
  Arena arena;  // last, so that the fields which every op needs share a cache line or two
};

}  // namespace flopsx

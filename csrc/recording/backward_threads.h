// What the threads that run backward passes know of each other, and of earlier passes.
#pragma once

#include <atomic>
#include <cstdint>

namespace flopsx {

// Relaxed throughout: these only decide whose time a gap is, and publish no other memory.
class BackwardThreads {
 public:
  // Whether a pass has run on several threads, as it does for a model on several devices.
  bool is_split() const { return is_split_.load(std::memory_order_relaxed); }

  // Notes that `thread` has met its first node of backward pass `task`.
  void join(int task, const void* thread) {
    const bool is_same_pass = task_.exchange(task, std::memory_order_relaxed) == task;
    if (runner_.exchange(thread, std::memory_order_relaxed) != thread && is_same_pass) {
      is_split_.store(true, std::memory_order_relaxed);
    }
  }

  // Notes that `thread` runs a node of a split pass. Returns whether it also ran the one before.
  bool take_turn(const void* thread) {
    is_split_.store(true, std::memory_order_relaxed);
    return runner_.exchange(thread, std::memory_order_relaxed) == thread;
  }

  std::uint64_t calls_before = 0;  // of the engine, before this recording was made
  std::atomic<std::uint32_t> passes{0};
  // Whether any graph had hooks or custom functions in C++, and whether any had the latter.
  std::atomic<bool> has_foreign_code{false};
  std::atomic<bool> has_cpp_functions{false};

 private:
  std::atomic<bool> is_split_{false};
  std::atomic<int> task_{-1};
  std::atomic<const void*> runner_{nullptr};
};

}  // namespace flopsx

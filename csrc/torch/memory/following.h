// Routes allocations to the active ledger, with the scope and phase of the allocating thread.
#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>

#include "recording/memory/ledger.h"

namespace flopsx::memory {

// The ledger's lock is held for a few dozen instructions, twice for each block. A mutex would
// double that cost.
class SpinLock {
 public:
  void lock() {
    while (is_held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_held_ = false;
};

// Owns a ledger, and connects it to the allocators. Only one follower is active at a time.
class Follower {
 public:
  Follower();
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;
  ~Follower();

  // Call both with the GIL. After a stop, the ledger is still told when its blocks on the CPU and
  // the meta device are freed, until another follower starts.
  void start();
  void stop();

  // `use` must not free a tensor.
  template <class Use>
  auto locked(Use use) {
    const std::lock_guard lock(lock_);
    return use(ledger_);
  }

  // Runs `use` on the latest follower's ledger. Allocators call this, so it must never throw.
  template <class Use>
  static void tell(Use use) noexcept {
    if (!last_.load(std::memory_order_relaxed)) return;
    const std::lock_guard lock(lock_);
    Follower* follower = last_.load(std::memory_order_relaxed);
    try {
      if (follower) use(follower->ledger_);
    } catch (const std::exception&) {
      follower->has_gaps = true;
    }
  }

  static bool is_following() { return following_.load(std::memory_order_relaxed); }

  std::atomic<bool> has_gaps{false};

 private:
  static inline SpinLock lock_;
  static inline std::atomic<Follower*> last_{nullptr};
  static inline std::atomic<bool> following_{false};
  Ledger ledger_;
};

inline DeviceId id_of(c10::Device device) {
  const bool has_index = !device.is_cpu() && !device.is_meta();
  return {static_cast<std::uint8_t>(device.type()),
          static_cast<std::int8_t>(has_index ? device.index() : -1)};
}

// Returns nothing on an intra-op worker thread, which is taken to work for the thread that
// allocated last.
std::optional<Origin> origin_here(c10::Device device, int task);

// Spans a module call. In a step that is not observed, what the call allocates is charged to that
// module, so that running out of memory there can be explained.
class SkippedCall {
 public:
  explicit SkippedCall(const void* module);
  SkippedCall(const SkippedCall&) = delete;
  SkippedCall& operator=(const SkippedCall&) = delete;
  ~SkippedCall();

 private:
  SiteNumber caller_;
};

void note_allocation(c10::Device device, const void* block, Bytes size, const Reported* reported);
void note_free(c10::Device device, const void* block, Bytes size, const Reported* reported);
void note_refusal(c10::Device device, Bytes size, const Reported* reported);

// False while a compiler, or flopsx itself, is the one that makes tensors on the meta device.
bool is_program_meta_work();

}  // namespace flopsx::memory

// Tells the ops that update the weights from the other ops that run outside any module.
//
// Clipping, a hand-written optimizer or a moving average has no range that marks it. Such work
// follows a backward pass, and begins with an op on a tensor that has the shape of a parameter.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "core/insert_only_map.h"

namespace flopsx {

// The shapes of the parameters, and so of their gradients, optimizer state and averages.
class ParameterShapes {
 public:
  void add(std::span<const std::int64_t> sizes) { shapes_.at(key_of(sizes), true); }
  bool has(std::span<const std::int64_t> sizes) const { return shapes_.find(key_of(sizes)); }

 private:
  static MapKey key_of(std::span<const std::int64_t> sizes) {
    MapKey key{sizes.size(), 1};
    for (const std::int64_t size : sizes) {
      key.first = mix_bits(key.first + static_cast<std::uint64_t>(size));
      key.second *= static_cast<std::uint64_t>(size);
    }
    return key;
  }

  InsertOnlyMap<bool> shapes_{64};
};

// One thread's progress from a backward pass to the next forward pass. Relaxed: autograd's queue
// orders a worker's begin() before the calling thread's next op.
class UpdateWatch {
 public:
  enum class Stage : std::uint8_t { none, after_backward, updating };

  Stage stage() const { return stage_.load(std::memory_order_relaxed); }
  void set(Stage stage) const { stage_.store(stage, std::memory_order_relaxed); }

  void begin(std::uint64_t optimizer_steps) const {
    optimizer_steps_.store(optimizer_steps, std::memory_order_relaxed);
    set(Stage::after_backward);
  }
  bool has_stepped(std::uint64_t optimizer_steps) const {
    return optimizer_steps != optimizer_steps_.load(std::memory_order_relaxed);
  }

  // Later ops belong to an update only if they use a parameter's shape again.
  void interrupt() const {
    if (stage() == Stage::updating) set(Stage::after_backward);
  }

 private:
  mutable std::atomic<Stage> stage_{Stage::none};
  mutable std::atomic<std::uint64_t> optimizer_steps_{0};
};

}  // namespace flopsx

// Which parameters have received a gradient in the current step.
//
// A parameter is identified by the address of its tensor, which is never dereferenced. It belongs
// to a model, and a step only counts for a model that got some gradient in that step.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/insert_only_map.h"

namespace flopsx {

class GradientLedger {
 public:
  using Cursor = InsertOnlyMap<std::atomic<bool>>::Cursor;

  // Any thread may call this.
  void note_gradient(std::uintptr_t address, Cursor& cursor) {
    std::atomic<bool>* received = received_.find({address, 0}, cursor);
    if (!received) return;
    // Relaxed: backward has returned, and so synchronized, by the time that a step ends.
    received->store(true, std::memory_order_relaxed);
    any_received_.store(true, std::memory_order_relaxed);
  }

  // The other methods are for one thread at a time. watch() returns the parameter's number.
  std::size_t watch(std::uintptr_t address, std::size_t model);

  // The parameters that have gone without a gradient so far in this step.
  std::vector<std::size_t> missed() const;
  void end_step();

  // The number of steps in which the parameter got a gradient, including the current step.
  std::uint64_t steps_used(std::size_t parameter) const;

 private:
  struct Parameter {
    bool has_gradient() const { return received->load(std::memory_order_relaxed); }

    std::atomic<bool>* received;
    std::size_t model;
    std::uint64_t earlier_steps = 0;
  };

  InsertOnlyMap<std::atomic<bool>> received_{64};
  std::atomic<bool> any_received_{false};  // spares an inference step the walk over all parameters
  std::vector<Parameter> parameters_;
  std::size_t models_ = 0;
};

}  // namespace flopsx

// The lengths of packed sequences and of a grouped product's groups: the only values of a tensor
// that a formula needs.
//
// Lengths in host memory are read at once. Lengths on an accelerator are copied asynchronously
// after the op's kernel, and the formula runs when they arrive, so the host never waits during a
// step.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <array>
#include <memory>

#include "core/arena.h"
#include "recording/recording.h"
#include "torch/taps/tap.h"

namespace flopsx {

// Holds a call's length tensors while it runs, since a boxed call consumes its arguments.
class LengthTensors {
 public:
  using Tensors = std::array<at::Tensor, cost::kMostLengths>;

  LengthTensors(const Tensors& tensors, Arena& arena);
  LengthTensors(const Tap& tap, c10::ArrayRef<c10::IValue> arguments, Arena& arena);

  // The lengths, or null unless all of them are in host memory.
  const cost::Lengths* on_host() const { return readable_ && !device_ ? &values_ : nullptr; }

  // Handles a `cost` that lacks its lengths. If they can be copied from the device, this clears
  // `cost`, and the true cost is added under `key` later. Otherwise it marks `cost` as an upper
  // bound. `bytes` is the initial value of Cost::bytes for the formula.
  void count_later(std::shared_ptr<Recording> recording, const Key& key, const cost::Rule& rule,
                   const cost::Call& call, Count bytes, cost::Cost& cost) const;

 private:
  Tensors on_device_;
  cost::Lengths values_;
  std::optional<c10::Device> device_;
  bool readable_ = true;
};

// Counts the calls whose lengths have reached the host, and gives the others upper bounds.
void count_waiting_calls();

}  // namespace flopsx

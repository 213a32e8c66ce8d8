// One call of a tapped op, from just before the op runs until it is added to the table.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/DispatchKeySet.h>

#include <optional>
#include <span>

#include "cost/rule.h"
#include "torch/scopes/scopes.h"
#include "torch/taps/operands/signature.h"
#include "torch/taps/tap.h"
#include "torch/thread/state.h"

namespace flopsx {

class LengthTensors;

inline bool is_on_cpu(c10::DispatchKeySet keys) {
  constexpr c10::DispatchKeySet kCpu(c10::BackendComponent::CPUBit);
  return (keys.raw_repr() & c10::full_backend_mask & ~kCpu.raw_repr()) == 0;
}

// When this is false, no tensor is asked for its device, which would call Python for a fake tensor.
inline bool is_on_accelerator(c10::DispatchKeySet keys) {
  return !is_on_cpu(keys) && !keys.has_backend(c10::BackendComponent::MetaBit);
}

// A tap makes an OpCall. If it `is_wanted`, the tap calls begin(), runs the op, and then calls
// stop() and count() if it `has_formula`, or else list(). An op that throws is not counted.
class OpCall {
 public:
  [[gnu::always_inline]] explicit OpCall(const Tap& tap)
      : tap_(tap), state_(ThreadState::current()) {}
  // Also does the work of begin() in the usual case: on the CPU, in the top frame. `stage` says
  // what is left to do.
  OpCall(const TypedTap& typed, c10::DispatchKeySet keys);
  [[gnu::always_inline]] ~OpCall() {
    state_.in_claimed_op &= !claims_;
    if (key_.op != kNoOp && state_.thread_recording) {
      state_.thread_recording->running_op.store(0, std::memory_order_relaxed);
    }
    if (frame_) [[unlikely]] {
      leave(frame_);
    }
  }

  OpCall(const OpCall&) = delete;
  OpCall& operator=(const OpCall&) = delete;

  bool is_wanted() const { return state_.observes_ops(); }

  // False if the op is to run without being counted.
  bool begin(c10::DispatchKeySet keys, const Survey& survey);
  bool has_formula() const { return claims_; }
  void note_boxed() { state_.recording()->boxed_calls.add(1); }
  Arena& arena() { return state_.arena; }

  // Supplies the sequence lengths for a rule that names some. They must outlive count().
  void use(const LengthTensors& lengths);

  // Restarts the op's timer, to leave out the time since begin().
  void restart() { start_ = clock::now(); }

  // False if the profile stopped while the op ran.
  bool stop() {
    read_clock();
    return is_same_epoch();
  }

  // A typed tap calls read_clock(), fills in `signature`, and calls count() only if repeat() does
  // not find an equal call that was counted in this scope before.
  [[gnu::always_inline]] void read_clock() { end_ = clock::now(); }
  bool repeat();
  void count(std::span<const cost::Operand> arguments, std::span<const cost::Operand> results);
  void list();

  enum class Stage : std::uint8_t { passing, to_begin, counting };
  Stage stage = Stage::passing;
  Signature signature;

 private:
  bool is_same_epoch() const { return state_.is_current() && state_.epoch() == epoch_; }
  bool begin_on_device(c10::Device device);
  void count_captured(const cost::Call& call, unsigned shaped, const cost::Cost& cost);
  bool begin_frame(bool uncounted, SiteNumber owner, const Survey& survey);
  void take_place(const Frame& frame);
  void remember(Key key, Row& row, Row* recomputed, const cost::Cost& cost);
  void finish_repeat(const Repeats::Repeat& known);
  void note_mask_and_lengths(const cost::Call& call, cost::Cost& cost);
  void claim() { claims_ = state_.in_claimed_op = true; }

  const Tap& tap_;
  ThreadState& state_;
  std::uint32_t epoch_ = 0;
  bool claims_ = false;
  bool updates_ = false;
  Key key_;
  Tick start_ = 0;
  Tick end_ = 0;
  Token frame_ = 0;
  std::uint64_t signature_ = 0;
  const LengthTensors* lengths_ = nullptr;
  const cost::Lengths* lengths_on_host_ = nullptr;
  Row* uncounted_ = nullptr;
  // During a graph capture, the table that counts the op instead of the recording's.
  Table* captured_ = nullptr;
  std::optional<StreamId> stream_;
  ThreadTimer::Ticket ticket_ = 0;
};

}  // namespace flopsx

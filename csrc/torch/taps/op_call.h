// One call of a tapped op, from just before its kernel to its row in the table.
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

// If not, the tensors need not be asked for their device, which for a fake one would call Python.
inline bool is_on_accelerator(c10::DispatchKeySet keys) {
  return !is_on_cpu(keys) && !keys.has_backend(c10::BackendComponent::MetaBit);
}

// A tap makes one, and if it `is_wanted`: begin(), the kernel, then stop() and count() if it
// `has_formula`, or else list(). A kernel that throws is not counted.
class OpCall {
 public:
  [[gnu::always_inline]] explicit OpCall(const Tap& tap)
      : tap_(tap), state_(ThreadState::current()) {}
  // Also begins it in the usual case: on the CPU, in the frame on top. See `stage`.
  OpCall(const TypedTap& typed, c10::DispatchKeySet keys);
  [[gnu::always_inline]] ~OpCall() {
    state_.in_claimed_op &= !claims_;
    if (frame_) [[unlikely]] {
      leave(frame_);
    }
  }

  OpCall(const OpCall&) = delete;
  OpCall& operator=(const OpCall&) = delete;

  bool is_wanted() const { return state_.armed() && !state_.in_claimed_op && !state_.muted; }

  // False if the op is to run without being counted.
  bool begin(c10::DispatchKeySet keys, const Survey& survey);
  bool has_formula() const { return claims_; }
  void note_boxed() { state_.recording()->boxed_calls.add(1); }
  Arena& arena() { return state_.arena; }

  // For a rule that names lengths. They must outlive count().
  void use(const LengthTensors& lengths);

  // Leaves the time since begin() out of the op's.
  void restart() { start_ = clock::now(); }

  // False if the profile stopped while the op ran.
  bool stop() {
    read_clock();
    return is_observed();
  }

  // For a typed tap: read_clock(), the signature, and then count() only if it is no `repeat` of a
  // call that has been counted here before.
  [[gnu::always_inline]] void read_clock() { end_ = clock::now(); }
  bool repeat();
  void count(std::span<const cost::Operand> arguments, std::span<const cost::Operand> results);
  void list();

  enum class Stage : std::uint8_t { passing, to_begin, counting };
  Stage stage = Stage::passing;
  Signature signature;

 private:
  bool is_observed() const { return state_.is_current() && state_.epoch() == epoch_; }
  bool begin_on_device(c10::Device device);
  void count_captured(const cost::Call& call, unsigned shaped, const cost::Cost& cost);
  bool begin_frame(bool uncounted, SiteNumber owner, const Survey& survey);
  void take_place(const Frame& frame);
  void remember(Key key, Row& row, Row* recomputed, const cost::Cost& cost);
  void finish_repeat(const Repeats::Repeat& known);
  void finish_attention(const cost::Call& call, cost::Cost& cost);
  void claim() { claims_ = state_.in_claimed_op = true; }

  const Tap& tap_;
  ThreadState& state_;
  std::uint32_t epoch_ = 0;
  bool claims_ = false;
  Key key_;
  Tick start_ = 0;
  Tick end_ = 0;
  Token frame_ = 0;
  std::uint64_t signature_ = 0;
  const LengthTensors* lengths_ = nullptr;
  const cost::Lengths* lengths_on_host_ = nullptr;
  Row* uncounted_ = nullptr;
  Table* captured_ = nullptr;  // takes the op in place of the recording's, if it is being captured
  std::optional<StreamId> stream_;
  ThreadTimer::Ticket ticket_ = 0;
};

}  // namespace flopsx

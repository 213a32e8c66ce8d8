#include <ATen/core/dispatch/Dispatcher.h>

#include "torch/scopes/reads.h"
#include "torch/taps/op_call.h"
#include "torch/taps/operands/describe.h"
#include "torch/taps/operands/lengths.h"
#include "torch/taps/tap_functions.h"

namespace flopsx {
namespace {

// Describes the last `count` values. A value that cannot be read becomes a tensor of unknown size.
std::span<const cost::Operand> describe_last(const c10::Stack& stack, std::size_t count,
                                             Arena& arena) {
  cost::Operand* operands = arena.take<cost::Operand>(count);
  for (std::size_t index = 0; index < count; ++index) {
    cost::Operand& operand = *new (operands + index) cost::Operand;
    try {
      describe(operand, stack[stack.size() - count + index], arena);
    } catch (const std::exception&) {
      operand = {};
      operand.kind = cost::Operand::Kind::tensor;
      operand.layout = cost::Operand::Layout::unknown;
    }
  }
  return {operands, count};
}

class BoxedTap final : public c10::OperatorKernel {
 public:
  explicit BoxedTap(const Tap& tap) : tap_(tap) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto run = [&] { op.redispatchBoxed(keys_below_tap(keys), stack); };
    if (!is_armed()) return run();
    if (tap_.reads_values && !keys.has_backend(c10::BackendComponent::MetaBit)) {
      const ThreadState& state = ThreadState::current();
      if (counts_reads(state)) note_read(state, !is_on_cpu(keys));
    }
    OpCall call(tap_);
    if (!call.is_wanted() || leaves_it_to_inner_ops(keys)) return run();

    const c10::FunctionSchema& schema = op.schema();
    const std::size_t count = schema.arguments().size();
    Survey survey(is_on_accelerator(keys), tap_.runs_on_source_device);
    for (const c10::IValue& value : torch::jit::last(*stack, count)) survey.look(value);
    if (!call.begin(keys, survey)) return run();
    call.note_boxed();
    if (!call.has_formula()) {
      run();
      return call.list();
    }
    call.arena().reset();
    const auto arguments = describe_last(*stack, count, call.arena());
    const auto run_and_count = [&] {
      call.restart();
      run();
      if (call.stop()) {
        call.count(arguments, describe_last(*stack, schema.returns().size(), call.arena()));
      }
    };
    if (!tap_.reads_lengths) return run_and_count();
    const LengthTensors lengths(tap_, torch::jit::last(*stack, count), call.arena());
    call.use(lengths);
    run_and_count();
  }

 private:
  bool leaves_it_to_inner_ops(c10::DispatchKeySet keys) const {
    return tap_.rule && tap_.rule->only_on_meta &&
           !keys.has_backend(c10::BackendComponent::MetaBit) && !tap_.has_user_formula;
  }

  const Tap& tap_;
};

}  // namespace

c10::KernelFunction boxed_tap(const Tap& tap) {
  return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<BoxedTap>(tap));
}

}  // namespace flopsx

#include "torch/taps/attention_entry.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "torch/backward/nodes.h"
#include "torch/taps/meta_attention.h"
#include "torch/thread/facts.h"
#include "torch/thread/state.h"

namespace flopsx {
namespace {

constinit thread_local std::uint64_t masks_noted = 0;

// Fake tensors, export, the compiler and make_fx must see the ops that they always see.
bool is_being_traced() {
  using Mode = c10::impl::TorchDispatchModeKey;
  return is_in_fake_kernel() ||
         std::ranges::any_of(std::array{Mode::FAKE, Mode::PROXY, Mode::FUNCTIONAL}, [](Mode mode) {
           return c10::impl::TorchDispatchModeTLS::get_mode(mode).has_value();
         });
}

bool observes_attention() {
  if (!is_armed()) return false;
  const ThreadState& state = ThreadState::current();
  return state.observes_ops() && !is_being_traced();
}

// Checkpointing requires a recomputation to save what the forward pass saved, even if observation
// has been switched on or off since. A backward pass on the meta device stays on its thread.
bool should_fuse_on_meta() {
  constinit thread_local bool fused_in_forward = false;
  if (current_backward_task() != kNoTask) return fused_in_forward && !is_being_traced();
  return fused_in_forward = observes_attention();
}

at::Tensor enter_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const std::optional<at::Tensor>& mask, double dropout, bool causal,
                           std::optional<double> scale, bool grouped) {
  const Attention call{query, key, value, mask, dropout, causal, scale, grouped};
  if (is_plain_meta(query) && should_fuse_on_meta()) {
    if (at::Tensor output = fused_on_meta(call); output.defined()) return output;
  }
  if (!is_armed()) return call.as_torch_does();
  const std::uint64_t noted = masks_noted;
  at::Tensor output = call.as_torch_does();
  if ((causal || call.has_mask()) && masks_noted == noted && observes_attention()) {
    Recording& recording = *ThreadState::current().recording();
    if (recording.counts_ops) recording.unknown_masks.add(1);
  }
  return output;
}

struct DropWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

std::optional<c10::RegistrationHandleRAII> wrap_attention_entry() {
  using Op = at::_ops::scaled_dot_product_attention;
  if (!std::is_same_v<Op::schema, decltype(enter_attention)>) return {};
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const c10::OperatorName name(Op::name, Op::overload_name);
  const std::string kernels = dispatcher.findSchema(name)->dumpState();
  if (kernels.find("CompositeImplicitAutograd[alias] (inactive)") != kernels.npos) return {};

  // This replaces the composite implementation, since registering at another key would change how
  // export treats the op. torch warns of a replaced implementation only once, so that warning is
  // saved for the user.
  DropWarnings drop;
  const c10::WarningUtils::WarningHandlerGuard dropping(&drop);
  const c10::WarningUtils::WarnAlways always;
  return dispatcher.registerImpl(
      name, c10::DispatchKey::CompositeImplicitAutograd,
      c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(enter_attention)), std::nullopt,
      nullptr, "flopsx");
}

void note_mask(Recording& recording, cost::Mask mask) {
  ++masks_noted;
  if (mask == cost::Mask::unknown) recording.unknown_masks.add(1);
}

}  // namespace flopsx

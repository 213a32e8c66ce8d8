#include "torch/scopes/updates.h"

#include <c10/core/AutogradState.h>

#include <algorithm>

#include "torch/scopes/child_weights.h"

namespace flopsx {
namespace {

using cost::Family;
using Stage = UpdateWatch::Stage;

bool has_parameter_shape(const Recording& recording, const at::Tensor* tensor) {
  if (!tensor || !tensor->defined() || is_unusual(*tensor->unsafeGetTensorImpl())) return false;
  return (tensor->is_floating_point() || tensor->is_complex()) &&
         recording.parameter_shapes.has(tensor->sizes());
}

bool is_scalar(const at::Tensor* tensor) {
  return !is_unusual(*tensor->unsafeGetTensorImpl()) && tensor->numel() == 1;
}

// Forward-mode AD is off inside a custom autograd function, which includes a compiled graph, and in
// inference mode. There, an op makes no autograd node although it is forward work.
bool is_forward_work(const Survey& survey) {
  return makes_node(survey.first_tensors()) ||
         !c10::AutogradState::get_tls_state().get_fw_grad_mode();
}

}  // namespace

bool is_update(ThreadState& state, const Tap& tap, const Survey& survey) {
  const Recording& recording = *state.recording();
  const UpdateWatch& watch = state.thread_recording->update;
  const bool has_stepped = watch.has_stepped(recording.optimizer_steps.load());
  if (has_stepped) watch.interrupt();
  const bool is_updating = watch.stage() == Stage::updating;
  const bool is_forward = is_forward_work(survey);

  // An optimizer may multiply matrices, but never begins with that.
  const bool multiplies = tap.rule && tap.rule->shaped;
  const ScopeId scope = state.thread_recording->stack.top().place.scope;
  if (recording.scopes.innermost_module(scope) != kNoSite ||
      (multiplies && (is_forward || !is_updating))) {
    watch.set(Stage::none);
    return false;
  }

  const auto tensors = survey.first_tensors();
  const auto is_like_parameter = [&](auto* each) { return has_parameter_shape(recording, each); };
  const bool fits =
      is_like_parameter(survey.first_listed) || std::ranges::any_of(tensors, is_like_parameter);
  // The next batch is usually made by ops of these families.
  const Family family = tap.rule ? tap.rule->family : Family::pointwise;
  const bool makes_data =
      family == Family::random || family == Family::indexing || family == Family::fill;
  if (is_forward || (makes_data && !fits && !std::ranges::all_of(tensors, is_scalar))) {
    watch.interrupt();
    return false;
  }
  if (is_updating) return true;
  if (!fits || makes_data) return false;
  // After an optimizer's step, the ops that follow a moving average are seldom part of the update.
  if (!has_stepped) watch.set(Stage::updating);
  return true;
}

bool is_amid_update(ThreadState& state) {
  const Recording& recording = *state.recording();
  const UpdateWatch& watch = state.thread_recording->update;
  const Place& place = state.thread_recording->stack.top().place;
  return watch.stage() == Stage::updating && !watch.has_stepped(recording.optimizer_steps.load()) &&
         recording.scopes.innermost_module(place.scope) == kNoSite;
}

Token enter_update() {
  ThreadState& state = ThreadState::current();
  if (!state.observes()) return 0;
  Frame frame = continuing_frame(state);
  frame.place.phase = Phase::optimizer;
  frame.forward_under_grad = true;
  return enter(state, frame);
}

}  // namespace flopsx

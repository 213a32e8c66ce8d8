#include "torch/scopes/ranges.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <string_view>

#include "torch/scopes/scopes.h"
#include "torch/taps/tap.h"

namespace flopsx {
namespace {

// A range that another thread closes stays open on this thread, and such ranges must not pile up.
constexpr std::size_t kDeepestRange = 1024;

constinit thread_local RangeListener range_listener = nullptr;

bool ends_in_range(const c10::Stack& stack) { return !stack.empty() && stack.back().isObject(); }

Token token_of_range(const c10::IValue& range) {
  return reinterpret_cast<std::uintptr_t>(range.internalToPointer());
}

void enter_optimizer(ThreadState& state, Token token, bool is_step) {
  if (!state.observes()) return;
  if (is_step) state.recording()->optimizer_steps.add(1);
  Frame frame = continuing_frame(state);
  frame.token = token;
  frame.place.phase = Phase::optimizer;
  frame.forward_under_grad = true;
  enter(state, frame);
}

void enter_named(ThreadState& state, Token token, std::string_view name) {
  if (!state.recording()->range_names.is_on.load(std::memory_order_relaxed)) return;
  if (state.in_claimed_op || !runs_the_program(state)) return;
  if (state.thread_recording->stack.depth() > kDeepestRange) return;
  // Naming a range calls Python, which lets other threads run, and they may stop the profile.
  const std::shared_ptr<Recording> recording = state.shared_recording();
  const SiteNumber site = recording->range_names.site_of(name, range_namer);
  const auto is_current = [&] { return ThreadState::current().recording() == recording.get(); };
  if (site == kNoSite || !is_current() || (range_listener && range_listener(site, token))) return;
  if (is_current()) enter_region_as(site, token);
}

void open_range(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const c10::IValue given = arguments.empty() ? c10::IValue() : arguments[0];
  op.redispatchBoxed(keys_below_tap(keys), stack);
  ThreadState& state = ThreadState::current();
  if (!state.thread_recording || !given.isString() || !ends_in_range(*stack)) return;

  const std::string_view name = given.toStringView();
  const Token token = token_of_range(stack->back());
  const bool is_step = name.starts_with("Optimizer.step#");
  if (is_step || name.starts_with("Optimizer.zero_grad#")) {
    enter_optimizer(state, token, is_step);
  } else if (!name.empty()) {
    enter_named(state, token, name);
  }
}

void close_range(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (ends_in_range(*stack)) {
    const Token token = token_of_range(stack->back());
    if (!range_listener || !range_listener(kNoSite, token)) leave_range(token);
  }
  op.redispatchBoxed(keys_below_tap(keys), stack);
}

}  // namespace

RangeNamer range_namer = nullptr;

void listen_to_ranges(RangeListener listener) { range_listener = listener; }

std::optional<c10::KernelFunction> range_tap(const c10::OperatorName& name) {
  using namespace std::string_view_literals;
  if (name.name == "profiler::_record_function_enter_new"sv) {
    return c10::KernelFunction::makeFromBoxedFunction<open_range>();
  }
  if (name.name == "profiler::_record_function_exit"sv && name.overload_name == "_RecordFunction") {
    return c10::KernelFunction::makeFromBoxedFunction<close_range>();
  }
  return std::nullopt;
}

}  // namespace flopsx

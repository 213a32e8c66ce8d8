#include "torch/backward/engine.h"

#include <ATen/ops/_indices_ops.h>
#include <ATen/ops/detach_ops.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include "core/vtable_override.h"
#include "torch/backward/passes.h"
#include "torch/taps/tap.h"

namespace flopsx {
namespace {

using torch::autograd::edge_list;
using torch::autograd::Engine;
using torch::autograd::SavedVariableHooks;
using torch::autograd::variable_list;

VtableOverride<Engine> engine_override;
std::atomic<int> passes_creating_graphs{0};
std::atomic<std::uint64_t> engine_calls{0};

// `Rest` are the parameters that newer releases of torch have added.
template <class... Rest>
variable_list execute(Engine* engine, const edge_list& roots, const variable_list& inputs,
                      bool keep_graph, bool create_graph, bool accumulate, const edge_list& outputs,
                      Rest... rest) {
  passes_creating_graphs += create_graph;
  ++engine_calls;
  ThreadState& caller = ThreadState::current();
  caller.first_unplaced_node = next_node_number();
  ++caller.engine_calls;
  // The frame keeps a pass that a hook starts from closing the pass that the hook is in.
  const auto close = c10::make_scope_exit([create_graph, &caller, outer = enter_node_code()] {
    passes_creating_graphs -= create_graph;
    --caller.engine_calls;
    ThreadState& state = ThreadState::current();
    if (state.thread_recording &&
        current_backward_task() != state.thread_recording->stack.top().task) {
      close_stale_pass(state);  // after an error, or if another thread ran the last node
    }
    leave(outer);
  });
  const auto original = engine_override.original(&Engine::execute, execute<Rest...>);
  return original(engine, roots, inputs, keep_graph, create_graph, accumulate, outputs, rest...);
}

template <class... Rest>
auto replacement_for(variable_list (Engine::*)(const edge_list&, const variable_list&, bool, bool,
                                               bool, const edge_list&, Rest...)) {
  return &execute<Rest...>;
}

template <class Hooks>
std::optional<c10::SafePyObject> unpack_hook_of(const Hooks& hooks) {
  if constexpr (requires { hooks.retrieve_unpack_hook(); }) return hooks.retrieve_unpack_hook();
  return std::nullopt;
}

// Unpacking may take long, as when it fetches an offloaded tensor, and comes before the node's op.
class ObservedHooks final : public SavedVariableHooks {
 public:
  explicit ObservedHooks(std::unique_ptr<SavedVariableHooks> hooks) : hooks_(std::move(hooks)) {}

  void call_pack_hook(const at::Tensor& tensor) override { hooks_->call_pack_hook(tensor); }

  at::Tensor call_unpack_hook() override {
    const auto close = c10::make_scope_exit([token = enter_node_code()] { leave(token); });
    return hooks_->call_unpack_hook();
  }

  std::optional<std::pair<c10::SafePyObject, c10::SafePyObject>> retrieve_unpack_hook_data()
      const override {
    return hooks_->retrieve_unpack_hook_data();
  }

  // This overrides a method that only newer releases of torch have.
  std::optional<c10::SafePyObject> retrieve_unpack_hook() const { return unpack_hook_of(*hooks_); }

 private:
  const std::unique_ptr<SavedVariableHooks> hooks_;
};

[[gnu::hot]] std::unique_ptr<SavedVariableHooks> saved_hooks(Engine* engine) {
  auto hooks =
      engine_override.original(&Engine::get_default_saved_variable_hooks, saved_hooks)(engine);
  return hooks ? std::make_unique<ObservedHooks>(std::move(hooks)) : std::move(hooks);
}

template <class Op>
[[gnu::hot]] at::Tensor note_arrival(c10::DispatchKeySet keys, const at::Tensor& gradient) {
  ThreadState& state = ThreadState::current();
  if (state.observes_ops()) {
    follow_backward(state, task_of(state));
  }
  return Op::redispatch(keys_below_tap(keys), gradient);
}

template <class Op>
c10::KernelFunction arrival_tap() {
  return c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(note_arrival<Op>));
}

}  // namespace

void watch_engine(bool on) {
  Engine& engine = Engine::get_default_engine();
  if (!on) return engine_override.uninstall(engine);
  engine_override.install(engine, {{&Engine::execute, replacement_for(&Engine::execute)},
                                   {&Engine::get_default_saved_variable_hooks, saved_hooks}});
}

std::uint64_t engine_calls_so_far() { return engine_calls; }

bool is_creating_graph() { return passes_creating_graphs.load() != 0; }

Token enter_node_code() {
  if (!is_armed() || current_backward_task() == kNoTask) return 0;
  ThreadState& state = ThreadState::current();
  if (!state.observes_ops()) return 0;
  Frame frame = continuing_frame(state);
  // Within another frame, such as a region, the code is already where it belongs.
  return state.thread_recording->stack.top().follows_nodes ? enter(state, frame) : 0;
}

std::optional<c10::KernelFunction> gradient_tap(const c10::OperatorName& name) {
  if (!name.overload_name.empty()) return std::nullopt;
  if (name.name == at::_ops::detach::name) return arrival_tap<at::_ops::detach>();
  if (name.name == at::_ops::_indices::name) return arrival_tap<at::_ops::_indices>();  // if sparse
  return std::nullopt;
}

}  // namespace flopsx

#include "torch/taps/tap_registry.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <future>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#endif

#include "torch/backward/engine.h"
#include "torch/collectives/collectives.h"
#include "torch/scopes/ranges.h"
#include "torch/taps/attention_entry.h"
#include "torch/taps/bypass.h"
#include "torch/taps/cost_rows.h"
#include "torch/taps/tap_functions.h"

namespace flopsx {
namespace {

using c10::DispatchKey;

enum class Treatment { tapped, inner_ops, no_work };

struct Installed {
  // These two are kept after uninstalling, for calls that are still in flight.
  std::unique_ptr<Tap> tap;
  c10::KernelFunction kernel;
  bool typed = false;
  std::optional<c10::RegistrationHandleRAII> registration;
  std::optional<c10::RegistrationHandleRAII> above_autograd;  // if the op calls_fbgemm_directly()
};

// Runs under the dispatcher's lock, so it cannot register taps. It only records what has changed.
class Listener final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle& op) override;
  void onOperatorDeregistered(const c10::OperatorHandle& op) override;
};

struct Registry {
  std::unordered_map<c10::OperatorName, Installed> installed;
  std::unordered_map<std::string, OpId> ids;
  std::vector<std::string> names{""};
  std::unordered_set<std::string> user_formulas;
  std::unordered_map<std::string, cost::Family> families;  // of the ops that have had a tap
  std::optional<c10::RegistrationHandleRAII> listener;
  std::optional<c10::RegistrationHandleRAII> attention_entry;

  std::mutex pending_mutex;
  std::unordered_map<c10::OperatorName, Tap*> seen;  // never freed: see install_taps()
  std::vector<const c10::OperatorName*> pending;
  std::vector<const c10::OperatorName*> pending_in_libraries;  // these are also in `pending`
};

// Never destroyed: other threads may still run ops while the process exits.
Registry& registry = *new Registry;
std::atomic<bool> any_pending{false};

const cost::Rule* library_rule(const std::string& name) {
  const cost::Rule* rule = name.starts_with("aten::") ? nullptr : cost::Rules::builtin().find(name);
  return rule && rule->of_library ? rule : nullptr;
}

void Listener::onOperatorRegistered(const c10::OperatorHandle& op) {
  const std::lock_guard lock(registry.pending_mutex);
  registry.pending.push_back(&registry.seen.try_emplace(op.operator_name()).first->first);
  any_pending = true;
  if (on_library_op && library_rule(op.operator_name().name)) {
    registry.pending_in_libraries.push_back(registry.pending.back());
    if (registry.pending_in_libraries.size() == 1) on_library_op();
  }
}

// The tap outlives the op's definition, and must not apply its rule to a later op of that name.
void Listener::onOperatorDeregistered(const c10::OperatorHandle& op) {
  const std::lock_guard lock(registry.pending_mutex);
  const auto found = registry.seen.find(op.operator_name());
  if (found != registry.seen.end() && found->second) found->second->unbind();
}

// Whether an overload was defined outside torch. Rules go by name, and anyone can add an overload
// that means something else under a known name. torch defines all of aten in its ATen sources, and
// in Python only ops without overloads. bitsandbytes defines its `out` overloads in Python.
bool is_foreign(const c10::OperatorHandle& op) {
  const c10::OperatorName& name = op.operator_name();
  if (name.getNamespace() == "aten") return op.debug().find("/ATen/") == std::string::npos;
  if (name.overload_name == "out" && library_rule(name.name)) return false;
  return !name.overload_name.empty() && op.debug().find(".cpp") == std::string::npos;
}

const cost::Rule* rule_by_tag(const c10::OperatorHandle& op) {
  static constexpr cost::Rule kPointwise{cost::per_result_element};
  static constexpr cost::Rule kViewCopy{
      .formula = cost::per_result_element, .factor = 0, .family = cost::Family::copy};
  if (op.hasTag(at::Tag::pointwise)) return &kPointwise;
  return op.hasTag(at::Tag::view_copy) ? &kViewCopy : nullptr;
}

// Generated overloads often lack the tags of the op that they were generated from.
const cost::Rule* rule_by_siblings(c10::OperatorName name) {
  if (name.name.ends_with('_') && !name.name.ends_with("__")) name.name.pop_back();
  for (const char* overload : {"", "Tensor", "Scalar", "int"}) {
    name.overload_name = overload;
    const auto sibling = c10::Dispatcher::singleton().findSchema(name);
    if (const cost::Rule* rule = sibling ? rule_by_tag(*sibling) : nullptr) return rule;
  }
  return nullptr;
}

const cost::Rule* rule_of(const c10::OperatorHandle& op) {
  if (is_foreign(op)) return nullptr;
  if (const cost::Rule* rule = cost::Rules::builtin().find(op.operator_name().name)) return rule;
  if (op.operator_name().getNamespace() != "aten") return nullptr;
  const cost::Rule* rule = rule_by_tag(op);
  return rule ? rule : rule_by_siblings(op.operator_name());
}

bool mentions_tensor(const c10::Type& type) {
  return type.kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type.containedTypes(),
                             [](const c10::TypePtr& inner) { return mentions_tensor(*inner); });
}

bool returns_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

bool is_tapped(const c10::OperatorName& name) {
  const auto found = registry.installed.find(name);
  return found != registry.installed.end() && found->second.registration;
}

// These ops are registered as composites, so they run at autograd's key and never get down to a
// tap. But they multiply without calling any op.
bool calls_fbgemm_directly(const c10::OperatorName& op) {
  const std::string_view name = op.name;
  return name.starts_with("aten::fbgemm_linear_int8_weight") ||
         name.starts_with("aten::fbgemm_linear_fp16_weight") ||
         (name.starts_with("aten::quantized_") && name.ends_with("_cell")) ||
         name == "aten::_wrapped_quantized_linear_prepacked";
}

Treatment treatment_of(const c10::OperatorHandle& op, const cost::Rule* rule) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view space = op.operator_name().getNamespace().value_or("");
  if (space == "profiler" || returns_view(schema) || op.hasTag(at::Tag::inplace_view)) {
    return Treatment::no_work;
  }
  const bool takes_tensor = std::ranges::any_of(
      schema.arguments(), [](const c10::Argument& each) { return mentions_tensor(*each.type()); });
  const bool selects_backend =
      op.hasKernelForDispatchKey(DispatchKey::BackendSelect) && !is_tapped(op.operator_name());
  if (!takes_tensor || selects_backend || space == "prims") return Treatment::inner_ops;

  if (rule && calls_fbgemm_directly(op.operator_name())) return Treatment::tapped;

  // A composite op decomposes above the tap, except on a back end that implements it directly.
  const auto has_kernel = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  if (has_kernel(DispatchKey::CompositeImplicitAutograd) &&
      std::ranges::none_of(std::array{DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::XPU,
                                      DispatchKey::CompositeExplicitAutograd},
                           has_kernel)) {
    return Treatment::inner_ops;
  }
  if (registry.user_formulas.contains(op.operator_name().name)) return Treatment::tapped;
  return rule && !rule->formula ? Treatment::inner_ops : Treatment::tapped;
}

void make_tap_function(Installed& entry) {
  auto kernel = typed_tap(*entry.tap);
  if (!kernel) kernel = gradient_tap(entry.tap->name);
  entry.typed = kernel.has_value();
  if (!kernel) kernel = collective_tap(entry.tap->name);
  if (!kernel) kernel = range_tap(entry.tap->name);
  entry.kernel = kernel ? std::move(*kernel) : boxed_tap(*entry.tap);
}

// Returns the op's entry if it needs a tap and has none registered yet, or else null.
Installed* prepare_tap(const c10::OperatorName& name) {
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op) return nullptr;
  const cost::Rule* rule = rule_of(*op);
  if (treatment_of(*op, rule) != Treatment::tapped && !range_tap(name) && !gradient_tap(name))
    return nullptr;

  Installed& entry = registry.installed[name];
  if (!entry.tap) {
    entry.tap = std::make_unique<Tap>(name, op_id(name.name));
    const std::lock_guard lock(registry.pending_mutex);
    registry.seen[name] = entry.tap.get();
  }
  if (rule && rule->formula) registry.families.emplace(name.name, rule->family);
  entry.tap->bind(op->schema(), rule);  // again, if the op was redefined
  entry.tap->use_user_formula(registry.user_formulas.contains(name.name));
  if (!entry.kernel.isValid()) make_tap_function(entry);
  return entry.registration ? nullptr : &entry;
}

void register_tap(Installed& entry) {
  if (entry.registration) return;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  entry.registration.emplace(dispatcher.registerImpl(
      entry.tap->name, DispatchKey::BackendSelect, entry.kernel, std::nullopt, nullptr, "flopsx"));
  if (entry.tap->rule && calls_fbgemm_directly(entry.tap->name)) {
    entry.above_autograd.emplace(dispatcher.registerImpl(
        entry.tap->name, DispatchKey::AutogradCPU, entry.kernel, std::nullopt, nullptr, "flopsx"));
  }
  if (entry.typed) allow_bypass(*dispatcher.findOp(entry.tap->name), entry.kernel);
}

std::string describe_treatment(const c10::OperatorHandle& op) {
  const Treatment treatment = treatment_of(op, rule_of(op));
  if (treatment != Treatment::tapped) {
    return treatment == Treatment::no_work ? "no work" : "inner ops";
  }
  if (collective_tap(op.operator_name())) return "collective";
  Tap tap(op.operator_name(), kNoOp);
  tap.bind(op.schema(), rule_of(op));
  return !tap.rule ? "uncounted" : tap.rule->shaped ? "contraction" : "formula";
}

std::vector<std::string_view> install_pending_taps() {
  if (!registry.listener) {
    // A new listener is told of every op that exists.
    registry.listener.emplace(
        c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>()));
    registry.attention_entry = wrap_attention_entry();
  }
  std::vector<const c10::OperatorName*> pending;
  {
    const std::lock_guard lock(registry.pending_mutex);
    pending.swap(registry.pending);
    registry.pending_in_libraries.clear();
    any_pending = false;
  }
  // Uninstalling frees the registrations. Made last, they then leave one hole in the heap.
  std::vector<Installed*> entries;
  for (const c10::OperatorName* name : pending) {
    if (Installed* entry = prepare_tap(*name)) entries.push_back(entry);
  }
  for (Installed* entry : entries) register_tap(*entry);
  std::vector<std::string_view> tapped;
  for (const Installed* entry : entries) tapped.push_back(entry->tap->name.name);
  return tapped;
}

}  // namespace

void (*on_library_op)() = nullptr;

std::vector<std::string_view> install_taps() {
#if __has_include(<sys/single_threaded.h>)
  // Tapping all ops makes thousands of small allocations. Among the program's own, they fragment
  // its heap and slow each step by a point. Another thread has a heap of its own, but a process's
  // second thread costs as much, since glibc then starts to lock.
  if (!registry.listener && !__libc_single_threaded) {
    return std::async(std::launch::async, install_pending_taps).get();
  }
#endif
  return install_pending_taps();
}

void install_library_taps() {
  std::vector<const c10::OperatorName*> pending;
  {
    const std::lock_guard lock(registry.pending_mutex);
    pending.swap(registry.pending_in_libraries);
  }
  for (const c10::OperatorName* name : pending) {
    if (Installed* entry = prepare_tap(*name)) register_tap(*entry);
  }
}

void uninstall_taps() {
  registry.listener.reset();
  registry.attention_entry.reset();
  forget_bypasses();
  for (auto& [name, entry] : registry.installed) {
    entry.registration.reset();
    entry.above_autograd.reset();
  }
}

bool has_untapped_ops() { return any_pending.load(std::memory_order_relaxed); }

OpId op_id(const std::string& name) {
  const auto [entry, added] = registry.ids.emplace(name, registry.names.size());
  if (added) registry.names.push_back(name);
  return entry->second;
}

const std::vector<std::string>& op_names() { return registry.names; }

const char* family_of(const std::string& name) {
  if (const auto found = registry.families.find(name); found != registry.families.end()) {
    return cost::name_of(found->second);
  }
  const cost::Rule* rule = cost::Rules::builtin().find(name);
  if (!rule && name.starts_with("aten::")) rule = rule_by_siblings({name, ""});
  return rule && rule->formula ? cost::name_of(rule->family) : nullptr;
}

void set_user_formula(const std::string& name, bool on) {
  on ? void(registry.user_formulas.insert(name)) : void(registry.user_formulas.erase(name));
  for (const c10::OperatorName& overload : c10::Dispatcher::singleton().getAllOpNames()) {
    if (overload.name != name) continue;
    if (is_tapped(overload)) {
      registry.installed[overload].tap->use_user_formula(on);
    } else if (registry.listener) {
      if (Installed* entry = prepare_tap(overload)) register_tap(*entry);
    }
  }
}

std::optional<CallCost> cost_by_rule(const std::string& name, const std::string& overload,
                                     std::span<const cost::Operand> arguments,
                                     std::span<const cost::Operand> results) {
  CallCost found;
  Tap tap({name, overload}, kNoOp);
  if (overload.starts_with('(')) {
    const auto names = std::string_view(overload).substr(1, overload.size() - 2);
    const cost::Rule* rule = library_rule(name);
    if (rule && rule->formula) tap.bind(schema_with_names(name, names), rule);
  } else if (const auto op = c10::Dispatcher::singleton().findSchema(tap.name)) {
    const cost::Rule* rule = rule_of(*op);
    if (rule ? !rule->formula : treatment_of(*op, rule) == Treatment::no_work) return found;
    tap.bind(op->schema(), rule);
  }
  const cost::Rule* rule = tap.rule;
  if (!rule) return std::nullopt;
  const cost::Call call{arguments, results, tap.binding, rule->factor, tap.in_place};
  found.cost.bytes = bytes_moved(tap, arguments, results);
  if (!apply_rule(*rule, call, found.cost)) return std::nullopt;
  const cost::Operand* typical = typical_tensor(call, rule);
  if (may_be_complex(typical, arguments)) {
    typical = allow_for_complex(tap, arguments, typical, found.cost);
  }
  found.dtype = dtype_of(typical, call, found.cost);
  for (unsigned index = 0; index < rule->shaped; ++index) {
    if (call[index].is_tensor()) found.shapes.push_back(call[index].sizes());
  }
  return found;
}

std::vector<OpStatus> op_statuses(const std::string& name) {
  std::vector<OpStatus> statuses;
  for (const c10::OperatorName& overload : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!name.empty() && overload.name != name) continue;
    if (const auto op = c10::Dispatcher::singleton().findSchema(overload)) {
      statuses.push_back({overload.name, overload.overload_name, describe_treatment(*op),
                          is_tapped(overload) && registry.installed[overload].typed});
    }
  }
  return statuses;
}

}  // namespace flopsx

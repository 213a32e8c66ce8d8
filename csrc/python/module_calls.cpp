#include "python/module_calls.h"

#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>

#include "core/pool.h"
#include "python/vectorcall.h"
#include "torch/backward/nodes.h"
#include "torch/memory/following.h"
#include "torch/scopes/forks.h"
#include "torch/scopes/scopes.h"
#include "torch/taps/tap_registry.h"

namespace flopsx {
namespace {

struct alignas(64) KnownModule {
  bool is(PyObject* module) const {
    return reference && reinterpret_cast<PyWeakReference*>(reference)->wr_object == module;
  }

  bool is_unusual() const { return is_scripted | (outputs_to_note != 0); }

  // A weak reference, which shows when another object has reused the address.
  PyObject* reference = nullptr;
  // The module that was called next last time, and likely will be again.
  KnownModule* follower = nullptr;
  ModuleEntryCache cache;
  unsigned long long last_call = 0;
  SiteNumber site = kNoSite;
  bool is_scripted = false;
  std::uint8_t outputs_to_note = 0;
  PyObject* address = nullptr;
};

struct KnownModules {
  Pool pool;
  std::pmr::unsynchronized_pool_resource recycled{&pool};
  std::pmr::unordered_map<SiteNumber, KnownModule> by_site{&pool};
  std::pmr::unordered_map<PyObject*, KnownModule*> by_address{&recycled};
};

// All guarded by the GIL.
PyFunctionObject* hooked = nullptr;
vectorcallfunc original_call = nullptr;
PyObject* listener = nullptr;
std::shared_ptr<OutputShapes> output_shapes;
bool watching_outermost = false;
unsigned long long call_count = 0;
KnownModules* modules = new KnownModules;
KnownModule* last_called = nullptr;

// Module calls in progress that began in a skipped step. They have no frame, but calls within them
// must not count as outermost.
constinit thread_local unsigned unobserved_calls = 0;

[[gnu::noinline]] KnownModule* look_up(PyObject* module) {
  const auto found = modules->by_address.find(module);
  return found != modules->by_address.end() && found->second->is(module) ? found->second : nullptr;
}

KnownModule* find(PyObject* module) {
  KnownModule* guess = last_called ? last_called->follower : nullptr;
  return guess && guess->is(module) ? guess : look_up(module);
}

// Each site keeps one entry, so that short-lived modules cannot grow the maps.
bool remember(PyObject* module, SiteNumber site, bool is_scripted, std::uint8_t outputs_to_note) {
  PyObject* reference = PyWeakref_NewRef(module, nullptr);
  if (!reference) return false;
  KnownModule& known = modules->by_site[site];
  const auto old = modules->by_address.find(known.address);
  if (old != modules->by_address.end() && old->second == &known) modules->by_address.erase(old);
  Py_XSETREF(known.reference, reference);
  known.address = module;
  known.site = site;
  known.is_scripted = is_scripted;
  known.outputs_to_note = outputs_to_note;
  modules->by_address[module] = &known;
  return true;
}

// Prefetches what the likely next module call will need, and the entry of the call after that.
void expect_follower(KnownModule& known) {
  if (last_called) last_called->follower = &known;
  last_called = &known;
  if (const KnownModule* next = known.follower) {
    __builtin_prefetch(next->reference);
    __builtin_prefetch(next->cache.account, /*for writing=*/1);
    __builtin_prefetch(next->follower, 1);
  }
}

// Calls a method of the listener. Python code lets other threads run, which may stop the profile or
// start another, so the answer is null if the listener has been replaced meanwhile.
template <class... Arguments>
PyObject* ask(const char* method, const char* format, Arguments... arguments) {
  PyObject* asked = Py_XNewRef(listener);
  if (!asked) return nullptr;
  PyObject* answer = PyObject_CallMethod(asked, method, format, arguments...);
  if (asked != listener) Py_CLEAR(answer);
  Py_DECREF(asked);
  return answer;
}

// The arguments of `Module._call_impl`, as a vectorcall gets them. The first is the module.
struct CallArguments {
  PyObject* const* values;
  std::size_t count;
  PyObject* keywords;
};

void report_outermost_call(SiteNumber site, const CallArguments& call) {
  const Py_ssize_t positional = PyVectorcall_NARGS(call.count);
  const Py_ssize_t named = call.keywords ? PyTuple_GET_SIZE(call.keywords) : 0;
  PyObject *args = PyTuple_New(positional - 1), *kwargs = PyDict_New();
  for (Py_ssize_t index = 1; args && index < positional; ++index) {
    PyTuple_SET_ITEM(args, index - 1, Py_NewRef(call.values[index]));
  }
  for (Py_ssize_t index = 0; kwargs && index < named; ++index) {
    PyObject* name = PyTuple_GET_ITEM(call.keywords, index);
    if (PyDict_SetItem(kwargs, name, call.values[positional + index]) != 0) Py_CLEAR(kwargs);
  }
  if (args && kwargs) Py_XDECREF(ask("on_outermost", "iOO", site, args, kwargs));
  Py_XDECREF(args);
  Py_XDECREF(kwargs);
}

// Does the rare work before a module call that needs Python. Returns false if the module cannot be
// observed, with a Python error set if the listener raised.
[[gnu::noinline]] bool prepare(const CallArguments& call) {
  PyObject* module = call.values[0];
  if (has_untapped_ops()) {
    Py_XDECREF(ask("on_new_ops", nullptr));
    if (PyErr_Occurred()) return false;
  }
  ThreadState& state = ThreadState::current();
  if (!state.thread_recording) return false;
  const SiteNumber caller =
      state.recording()->scopes.innermost_module(continuing_frame(state).place.scope);
  if (!find(module)) {
    PyObject* answer = ask("site_of", "Oi", module, caller);
    if (!answer) return false;
    SiteNumber site = kNoSite;
    int is_scripted = 0;
    std::uint8_t outputs_to_note = 0;
    PyArg_ParseTuple(answer, "Ipb", &site, &is_scripted, &outputs_to_note);
    Py_DECREF(answer);
    if (site == kNoSite || !remember(module, site, is_scripted, outputs_to_note)) return false;
  }
  if (KnownModule* known = find(module);
      known && known->cache.contexts == known->cache.kManyContexts) {
    PyObject* answer = ask("has_one_place", "I", known->site);
    if (!answer) return false;
    Py_DECREF(answer);
    if (!(known = find(module))) return false;
    known->cache.has_one_place = answer == Py_True;
    known->cache.contexts = known->cache.kManyContexts + 1;
  }
  if (watching_outermost && caller == kNoSite && unobserved_calls == 0 &&
      current_backward_task() == kNoTask) {
    if (const KnownModule* known = find(module)) report_outermost_call(known->site, call);
  }
  return !PyErr_Occurred();
}

bool needs_preparing(const ThreadState& state, const KnownModule& known) {
  return (watching_outermost && state.open_calls == 0) || has_untapped_ops() ||
         known.cache.contexts == known.cache.kManyContexts;
}

Token enter_call(ThreadState& state, KnownModule& known) {
  known.last_call = ++call_count;
  expect_follower(known);
  return enter_module(state, known.site, known.cache);
}

// Returns the module's entry, or null if the call is not to be observed.
KnownModule* ready(const CallArguments& call) {
  PyObject* module = call.values[0];
  const ThreadState& state = ThreadState::current();
  if (!runs_the_program(state) || (!state.armed() && unobserved_calls != 0)) return nullptr;
  KnownModule* known = find(module);
  if (known && state.armed() && !needs_preparing(state, *known)) return known;
  return prepare(call) && ThreadState::current().armed() ? find(module) : nullptr;
}

// Calls a TorchScript module, or a module whose output shapes are still being recorded.
[[gnu::noinline]] PyObject* unusual_call(PyObject* function, PyObject* const* arguments,
                                         std::size_t count, PyObject* keywords) {
  ThreadState& state = ThreadState::current();
  std::optional<ForkOrigin> origin;
  KnownModule* known = find(arguments[0]);
  if (!known || !state.thread_recording) return original_call(function, arguments, count, keywords);
  if (known->is_scripted) origin.emplace(state);
  const ScopeId scope = known->cache.scope;
  // The call may stop the profile, or start another.
  const auto shapes = known->outputs_to_note ? output_shapes : nullptr;
  if (shapes) --known->outputs_to_note;
  PyObject* result = original_call(function, arguments, count, keywords);
  if (shapes && result) shapes->note(scope, result);
  return result;
}

[[gnu::noinline]] PyObject* any_call(PyObject* function, PyObject* const* arguments,
                                     std::size_t count, PyObject* keywords) {
  if (PyVectorcall_NARGS(count) == 0) return original_call(function, arguments, count, keywords);
  KnownModule* known = ready({arguments, count, keywords});
  // The listener handles its own errors. What gets here is the user's, such as KeyboardInterrupt.
  if (!known && PyErr_Occurred()) return nullptr;
  const bool is_unusual = known && known->is_unusual();
  const Token token = known ? enter_call(ThreadState::current(), *known) : 0;
  unsigned& open_calls = known ? ThreadState::current().open_calls : unobserved_calls;
  const memory::SkippedCall skipped(arguments[0]);
  ++open_calls;
  PyObject* result =
      (is_unusual ? unusual_call : original_call)(function, arguments, count, keywords);
  --open_calls;
  leave(token);
  if (!known && open_calls == 0) {
    // A call in a skipped step has no frame, but its end may be that of the last step.
    if (auto* own = ThreadState::current().thread_recording) own->stack.note_work(clock::now());
  }
  return result;
}

// The fast path of any_call(), for a module that has been called before.
[[gnu::hot, gnu::flatten]] PyObject* observed_call(PyObject* function, PyObject* const* arguments,
                                                   std::size_t count, PyObject* keywords) {
  if (!is_armed() && !watching_outermost) [[unlikely]] {
    return original_call(function, arguments, count, keywords);
  }
  ThreadState& state = ThreadState::current();
  KnownModule* known = PyVectorcall_NARGS(count) ? find(arguments[0]) : nullptr;
  if (!known || !state.armed() || known->is_unusual() || needs_preparing(state, *known) ||
      !runs_the_program(state)) [[unlikely]] {
    return any_call(function, arguments, count, keywords);
  }
  const Token token = enter_call(state, *known);
  ++state.open_calls;
  PyObject* result = original_call(function, arguments, count, keywords);
  --state.open_calls;
  leave_on(state.updated(), token);
  return result;
}

}  // namespace

void hook_module_calls(PyObject* function, PyObject* new_listener,
                       std::shared_ptr<OutputShapes> shapes) {
  unhook_module_calls();
  hooked = reinterpret_cast<PyFunctionObject*>(Py_NewRef(function));
  listener = Py_NewRef(new_listener);
  output_shapes = std::move(shapes);
  original_call = hooked->vectorcall;
  set_vectorcall(hooked, observed_call);
}

void unhook_module_calls() {
  if (!hooked) return;
  set_vectorcall(hooked, original_call);
  watching_outermost = false;
  last_called = nullptr;
  const std::unique_ptr<KnownModules> old(std::exchange(modules, new KnownModules));
  for (const auto& [site, known] : old->by_site) Py_XDECREF(known.reference);
  Py_CLEAR(hooked);
  Py_CLEAR(listener);
  output_shapes.reset();
}

void watch_outermost_calls(bool on) { watching_outermost = on; }

unsigned long long module_call_count() { return call_count; }

unsigned long long last_call_of(int site) {
  const auto found = modules->by_site.find(site);
  return found == modules->by_site.end() ? 0 : found->second.last_call;
}

}  // namespace flopsx

// The extension's Python interface. It only forwards calls, and passes only plain types, because
// torch's pybind11 types are registered in torch's own copy of pybind11.
#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "device/events/event_source.h"
#include "device/kernels/kernel_source.h"
#include "python/bindings/parts.h"
#include "python/function_calls.h"
#include "python/module_calls.h"
#include "python/user_formulas.h"
#include "python/values.h"
#include "recording/snapshot.h"
#include "torch/backward/engine.h"
#include "torch/collectives/collectives.h"
#include "torch/compiled/generated_code.h"
#include "torch/control/observe.h"
#include "torch/device/guard_events.h"
#include "torch/scopes/ranges.h"
#include "torch/scopes/scopes.h"
#include "torch/taps/operands/lengths.h"
#include "torch/taps/tap_registry.h"

namespace py = pybind11;
using namespace flopsx;

namespace {

std::optional<cost::Cost> to_cost(const py::object& triple) {
  if (triple.is_none()) return std::nullopt;
  cost::Cost cost;
  if (!cost_from_python(triple.ptr(), cost)) throw py::error_already_set();
  return cost;
}

// A name may hold lone surrogates, as a file name does if it is not UTF-8.
OpId op_named(const py::str& name) {
  return op_id(
      py::bytes(steal_or_throw(PyUnicode_AsEncodedString(name.ptr(), "utf-8", "surrogatepass"))));
}

// The address of the C++ object behind one of torch's pybind11 objects. For any other object the
// result is meaningless.
const void* address_in(py::handle object) {
  using Instance = py::detail::instance;
  if (Py_TYPE(object.ptr())->tp_basicsize < Py_ssize_t{sizeof(Instance)}) return nullptr;
  return reinterpret_cast<const Instance*>(object.ptr())->simple_value_holder[0];
}

// Makes a method do nothing unless its recording is the running one. Another recording may have
// started since the caller looked up a site or a scope, and there the numbers mean nothing.
template <class Result, class... Arguments>
auto if_current(Result (*function)(Arguments...)) {
  return [function](const Recording& self, Arguments... arguments) {
    return ThreadState::current().recording() == &self ? function(arguments...) : Result();
  };
}

std::shared_ptr<Recording> make_recording(bool counts_ops, bool kernel_records,
                                          double pause_seconds, std::uint64_t pending_per_stream) {
  const EventLimits limits{pause_seconds, pending_per_stream, counts_ops};
  const auto make_source = [&](DeviceStatus& status, Table& table) -> std::unique_ptr<TimeSource> {
    if (!kernel_records) return std::make_unique<EventSource>(guard_events(), status, limits);
    return std::make_unique<KernelSource>(guard_events(), status, limits, table, counts_ops);
  };
  auto recording = std::make_shared<Recording>(counts_ops, guard_events(), make_source);
  recording->backward.calls_before = engine_calls_so_far();
  return recording;
}

void bind_recording(py::module_& module) {
  py::class_<Recording, std::shared_ptr<Recording>>(module, "Recording", py::module_local())
      .def(py::init(&make_recording))
      .def("end_step",
           [](Recording& self) {
             self.end_step();
             return has_untapped_ops() || self.device_status.faulted();
           })
      .def("boxed_calls", [](const Recording& self) { return self.boxed_calls.load(); })
      .def("watch_parameter",
           [](Recording& self, std::uintptr_t address, std::size_t model) {
             return self.gradients.watch(address, model);
           })
      .def("own_weight",
           [](Recording& self, std::uintptr_t address, std::int64_t elements, SiteNumber owner,
              const std::vector<SiteNumber>& above) {
             self.weights.add(address, elements, owner, above);
           })
      .def("missed_parameters", [](const Recording& self) { return self.gradients.missed(); })
      .def("end_gradient_step",
           [](Recording& self) {
             const auto missed = self.gradients.missed();
             self.gradients.end_step();
             return missed;
           })
      .def("steps_used", [](const Recording& self,
                            std::size_t parameter) { return self.gradients.steps_used(parameter); })
      .def("optimizer_steps", [](const Recording& self) { return self.optimizer_steps.load(); })
      .def(
          "drain",
          [](Recording& self) {
            count_waiting_calls();
            return self.source().drain();
          },
          py::call_guard<py::gil_scoped_release>())
      .def("expect_device",
           [](Recording& self, const std::string& type) {
             const DeviceId device{device_type_named(type)};
             if (self.device_status.device_type() != device.type)
               self.device_status.device = device;
           })
      .def("device_fault",
           [](const Recording& self) { return py::bytes(self.device_status.fault()); })
      .def("dropped_timings",
           [](const Recording& self) { return self.device_status.dropped.load(); })
      .def("forgotten_nodes", [](const Recording& self) { return self.forgotten_nodes.load(); })
      .def("captured_ops", [](const Recording& self) { return self.captured_ops.load(); })
      .def("fake_ops", [](const Recording& self) { return self.fake_ops.load(); })
      .def("unknown_masks", [](const Recording& self) { return self.unknown_masks.load(); })
      .def("out_of_scopes", [](const Recording& self) { return self.scopes.full(); })
      .def("current_scope", if_current(current_scope))
      .def("enter_region", if_current(enter_region))
      .def("resume_region", if_current(resume_region))
      .def("enter_recompute", if_current(enter_recompute))
      .def("enter_on_behalf", if_current(enter_on_behalf))
      .def("set_excluded", if_current(set_excluded));
}

PyObject* range_listener = nullptr;  // guarded by the GIL

bool tell_range_listener(SiteNumber site, Token token) {
  if (!Py_IsInitialized()) return false;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* answer =
      PyObject_CallFunction(range_listener, "IK", site, static_cast<unsigned long long>(token));
  const bool is_handled = answer == Py_True;
  Py_XDECREF(answer);
  if (PyErr_Occurred()) clear_or_defer_error();
  PyGILState_Release(gil);
  return is_handled;
}

void set_range_listener(const py::object& listener) {
  if (!listener.is_none()) Py_XSETREF(range_listener, Py_NewRef(listener.ptr()));
  listen_to_ranges(listener.is_none() ? nullptr : tell_range_listener);
}

// Clean-up that Python code cannot guarantee: Ctrl-C can land on the first line of a function,
// before any `try` in it, or on the line that would have released a lock.
void bind_guards(py::module_& module) {
  module.def("call_muted", [](const py::function& function) {
    const auto release = c10::make_scope_exit([token = mute()] { unmute(token); });
    return function();
  });
  module.def("call_locked", [](const py::object& lock, const py::function& function) {
    lock.attr("acquire")();
    PyObject* result = PyObject_CallNoArgs(function.ptr());
    {
      const py::error_scope pending;
      lock.attr("release")();
    }
    return steal_or_throw(result);
  });
  module.def("guarded_method", [](const py::function& method, const py::function& on_failure) {
    const py::cpp_function call([=](const py::args& arguments) {
      try {
        return method(*arguments);
      } catch (const py::error_already_set&) {
        on_failure(arguments[0]);
        throw;
      }
    });
    return steal_or_throw(PyInstanceMethod_New(call.ptr()));
  });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  bind_recording(module);
  bind_guards(module);
  bind_device(module);
  bind_compiled(module);
  bind_libraries(module);
  bind_jobs(module);
  bind_lines(module);
  bind_memory(module);
  bind_timeline(module);
  bind_steps(module);
  module.def("hook_function_backward",
             [](py::handle method) { hook_function_backward(method.ptr()); });
  module.def("unhook_function_backwards", unhook_function_backwards);
  module.def("observe", observe, py::arg("recording").none(true), py::arg("armed"));
  module.def("flush", flush_thread);

  module.def("install_taps", install_taps);
  module.def("uninstall_taps", uninstall_taps);
  module.def("has_untapped_ops", has_untapped_ops);
  module.def("op_statuses", op_statuses, py::arg("name") = "");
  module.def("family_of", family_of);
  module.def("set_user_formula", set_user_formula);
  module.def("set_formula_handler", [](py::handle handler) { set_formula_handler(handler.ptr()); });

  py::class_<OutputShapes, std::shared_ptr<OutputShapes>>(module, "OutputShapes",
                                                          py::module_local())
      .def(py::init())
      .def("by_scope", [](const OutputShapes& shapes) {
        return py::reinterpret_steal<py::dict>(shapes.by_scope());
      });
  module.def("hook_module_calls",
             [](py::handle function, py::handle listener, std::shared_ptr<OutputShapes> shapes) {
               hook_module_calls(function.ptr(), listener.ptr(), std::move(shapes));
             });
  module.def("unhook_module_calls", unhook_module_calls);
  module.def("watch_outermost_calls", watch_outermost_calls);
  module.def("module_call_count", module_call_count);
  module.def("last_call_of", last_call_of);

  module.def("enter_opaque", [](const py::str& name, const py::object& cost) {
    return enter_opaque(op_named(name), to_cost(cost));
  });
  module.def("enter_wait", [](py::handle work) { return enter_wait(address_in(work)); });
  module.def("note_coalesced", [](py::handle work) { note_coalesced(address_in(work)); });
  module.def("leave", leave);
  module.def("leave_range", leave_range);
  module.def("listen_to_ranges", set_range_listener);
  module.def("mute", mute);
  module.def("unmute", unmute);
}

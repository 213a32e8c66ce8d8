#include <pybind11/stl.h>

#include "python/bindings/parts.h"
#include "python/fatal_signals.h"
#include "recording/recording.h"
#include "torch/backward/engine.h"
#include "torch/device/guard_events.h"
#include "torch/taps/tap_registry.h"

namespace py = pybind11;

namespace flopsx {
namespace {

py::object name_of_op(OpId op) {
  const std::string& name = op_names().at(op);
  return op == kNoOp ? py::none()
                     : py::reinterpret_steal<py::object>(
                           PyUnicode_DecodeUTF8(name.data(), name.size(), "replace"));
}

py::object describe_op(const Recording& recording, const std::optional<Key>& key) {
  if (!key) return py::none();
  return py::make_tuple(recording.scopes.innermost_module(key->scope), static_cast<int>(key->phase),
                        name_of_op(key->op), key->accuracy == Accuracy::collective);
}

}  // namespace

void bind_jobs(py::module_& module) {
  module.def("delay_fatal_signals", [](py::handle call) { delay_fatal_signals(call.ptr()); });
  module.def("has_fatal_signal", has_fatal_signal);
  module.def("resume_fatal_signal", resume_fatal_signal);

  module.def("log_collectives", [](Recording& recording) { recording.collectives.is_on = true; });
  // Changes whenever a model or a backward pass has been called, or a collective launched.
  module.def("work_so_far", [](const Recording& recording) {
    return recording.last_work() + engine_calls_so_far() + recording.collectives.calls.load();
  });
  module.def("latest_collectives", [](Recording& recording) {
    py::list found;
    for (const auto& call : recording.collectives.latest(guard_events(), recording.device_status)) {
      found.append(py::make_tuple(call.group, call.peer, name_of_op(call.kind), call.number,
                                  call.bytes, call.arrival.event == nullptr));
    }
    return found;
  });
  module.def("running_op", [](const Recording& recording) {
    return describe_op(recording, recording.running_op());
  });
  module.def("oldest_unfinished_op", [](const Recording& recording) {
    const Row* wanted = recording.source().oldest_unfinished();
    std::optional<Key> found;
    recording.table.for_each([&](const Key& key, const Row& row) {
      if (&row == wanted) found = key;
    });
    return describe_op(recording, found);
  });
}

}  // namespace flopsx

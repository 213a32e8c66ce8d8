#include <pybind11/stl.h>

#include "device/device_wait.h"
#include "device/kernels/cupti.h"
#include "python/bindings/parts.h"
#include "torch/collectives/collectives.h"
#include "torch/control/observe.h"
#include "torch/device/graphs.h"
#include "torch/device/guard_events.h"
#include "torch/device/stream_waits.h"
#include "torch/taps/tap_registry.h"

namespace py = pybind11;

namespace flopsx {

void bind_device(py::module_& module) {
  py::class_<CapturedGraph, std::shared_ptr<CapturedGraph>>(module, "CapturedGraph",
                                                            py::module_local())
      .def("end", end_capture);
  module.def("begin_capture", begin_capture);
  module.def("enter_replay", [](const std::string& name, CapturedGraph* graph) {
    return enter_replay(op_id(name), graph);
  });
  module.def("replace_clock", [](std::uintptr_t function) {
    clock::replace(reinterpret_cast<Tick (*)()>(function));
  });
  module.def("distrust_capture_modes", distrust_capture_modes);
  module.def("hold_reads", hold_reads, py::call_guard<py::gil_scoped_release>());

  module.def("enter_stream_wait", enter_stream_wait);
  module.def("enter_wait_in_scope", enter_wait_in_scope);
  module.def("enter_broadcasts", enter_broadcasts);
  module.def("enter_coalesced", enter_coalesced);

  py::class_<DeviceWait>(module, "DeviceWait", py::module_local())
      .def(py::init([](Recording& recording, const std::optional<std::string>& type) {
             return std::make_unique<DeviceWait>(guard_events(), recording.device_status,
                                                 recording.source(),
                                                 type ? device_type_named(*type) : 0);
           }),
           py::keep_alive<1, 2>())
      .def("unfinished", &DeviceWait::unfinished, py::call_guard<py::gil_scoped_release>());
  module.def("seconds_between_ops", [](const Recording& recording) {
    const DeviceStatus& status = recording.device_status;
    return std::pair(status.direct_nanoseconds.load() / 1e9,
                     status.unowned_nanoseconds.load() / 1e9);
  });

  module.def("source_status", [](const Recording& recording) {
    const SourceStatus status = recording.source().status();
    return std::tuple(status.has_kernel_records, status.gave_way, status.records, status.lost,
                      status.invalid, status.graph_records);
  });
  module.def("give_way", [](Recording& recording, const std::string& reason) {
    recording.source().give_way(reason);
    // Publishing the recording again makes each thread fetch its new timer.
    const ThreadState& state = ThreadState::current();
    if (state.recording() == &recording && state.armed()) observe(state.shared_recording(), true);
  });
  module.def("lent_record_buffers", [] { return Cupti::instance().lent_buffers(); });
  module.def("recall_record_buffers", [] { Cupti::instance().recall_buffers(); });
}

}  // namespace flopsx

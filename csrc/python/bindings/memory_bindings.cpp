#include <pybind11/stl.h>

#include "core/vtable_override.h"
#include "python/bindings/parts.h"
#include "python/output_shapes.h"
#include "torch/memory/accelerators.h"
#include "torch/memory/allocators.h"
#include "torch/memory/following.h"
#include "torch/memory/holdings.h"

namespace py = pybind11;

namespace flopsx {
namespace {

using namespace memory;

c10::TensorImpl* required_tensor(py::handle value) {
  if (c10::TensorImpl* tensor = tensor_of(value.ptr())) return tensor;
  throw py::type_error("expected a tensor");
}

// Assigns the tensor of each (holder, tensor) pair to its holder. The list keeps the tensors alive.
// Returns the pairs of holders that turn out to share a tensor.
std::vector<std::pair<Holder, Holder>> hold_all(Follower& self, int use, const py::list& pairs) {
  std::vector<std::pair<Holder, c10::TensorImpl*>> tensors;
  for (const py::handle each : pairs) {
    const auto pair = py::reinterpret_borrow<py::tuple>(each);
    tensors.emplace_back(pair[0].cast<Holder>(), required_tensor(pair[1]));
  }
  return self.locked([&](Ledger& ledger) {
    std::vector<std::pair<Holder, Holder>> shared;
    for (const auto& [holder, tensor] : tensors) {
      const Holder first = use == kParameters
                               ? hold_parameter(ledger, *tensor, holder)
                               : hold(ledger, *tensor, holder, static_cast<Use>(use));
      if (first != holder) shared.emplace_back(first, holder);
    }
    return shared;
  });
}

std::string name_of(DeviceId id) {
  return c10::Device(static_cast<c10::DeviceType>(id.type), id.index).str();
}

// flopsx/capture/memory/ledger.py names the fields.
py::tuple summary_of(Follower& self) {
  const Summary summary = self.locked([](Ledger& ledger) { return ledger.summary(); });
  py::list devices, owners, samples;
  for (const DeviceSummary& device : summary.devices) {
    py::list marks;
    for (const auto& [time, bytes, reserved, origin] : device.marks) {
      marks.append(py::make_tuple(time, bytes, reserved, origin.scope,
                                  static_cast<int>(origin.phase), origin.use != kBefore,
                                  origin.is_skipped));
    }
    const Trend& trend = device.trend;
    devices.append(
        py::make_tuple(name_of(device.id), device.has_reported, device.refused, marks,
                       py::make_tuple(trend.last_step - trend.first_step, trend.ends, trend.highs,
                                      trend.falls, trend.last - trend.first),
                       device.optimizer_peak));
  }
  for (const Owner& owner : summary.owners) {
    owners.append(py::make_tuple(name_of(owner.device), owner.holder, owner.scope, owner.saved,
                                 owner.after_last_step - owner.after_first_step, owner.is_skipped));
  }
  for (const auto* series : {&summary.activations, &summary.gradients, &summary.optimizer}) {
    samples.append(py::make_tuple(series->kept(), series->largest()));
  }
  return py::make_tuple(devices, owners, samples, self.has_gaps.load());
}

}  // namespace

void bind_memory(py::module_& module) {
  py::module_ memory = module.def_submodule("memory");
  py::class_<Follower>(memory, "Follower", py::module_local())
      .def(py::init())
      .def("start", &Follower::start)
      .def("stop", &Follower::stop)
      .def("hold", hold_all)
      .def("summary", summary_of)
      .def("turnover",
           [](Follower& self) {
             return self.locked([](Ledger& ledger) { return ledger.turnover(); });
           })
      .def("note_use",
           [](Follower& self, const py::list& tensors, bool are_new) {
             for (const py::handle each : tensors) note_use(self, *required_tensor(each), are_new);
           })
      .def("name_modules",
           [](Follower& self, const std::vector<std::pair<Address, SiteNumber>>& sites) {
             self.locked([&](Ledger& ledger) {
               for (const auto& [module, site] : sites) ledger.name_module(module, site);
             });
           })
      .def("count_for",
           [](Follower& self, std::optional<int> kind) {
             self.locked([&](Ledger& ledger) {
               ledger.count_for(kind ? std::optional(MarkKind(*kind)) : std::nullopt);
             });
           })
      .def("end_step", [](Follower& self, std::int64_t index) {
        self.locked([&](Ledger& ledger) { ledger.end_step(index); });
      });
  memory.def("listen_on_this_thread", listen_on_this_thread);
  memory.def("resize_on_meta", [](py::handle tensor, std::size_t size) {
    resize_on_meta(*required_tensor(tensor)->storage().unsafeGetStorageImpl(), size);
  });
  memory.def("leave_slot", leave_slot);
  memory.def("is_in_any_slot", is_in_any_slot);
  memory.def("overrides_failed", [] { return any_override_failed.load(); });
}

}  // namespace flopsx

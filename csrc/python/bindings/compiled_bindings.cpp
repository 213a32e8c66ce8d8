#include <c10/core/ScalarType.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <tuple>

#include "python/bindings/parts.h"
#include "python/values.h"
#include "torch/compiled/generated_code.h"
#include "torch/device/guard_events.h"
#include "torch/taps/cost_rows.h"
#include "torch/taps/tap_registry.h"

namespace py = pybind11;

namespace flopsx {
namespace {

using cost::Operand;

at::ScalarType dtype_named(const std::string& name) { return c10::getStringToDtypeMap().at(name); }

std::span<const Operand> operands_from(py::handle values, Arena& arena);

// A tensor is (dtype name, sizes), with its number of distinct elements added if it is broadcast.
void fill(Operand& operand, py::handle value, Arena& arena) {
  if (py::isinstance<py::tuple>(value)) {
    const auto tensor = value.cast<py::tuple>();
    const auto sizes = tensor[1].cast<std::vector<std::int64_t>>();
    const at::ScalarType dtype = dtype_named(tensor[0].cast<std::string>());
    operand.kind = Operand::Kind::tensor;
    operand.dtype = static_cast<std::uint8_t>(dtype);
    operand.complex = c10::isComplexType(dtype);
    operand.floating = c10::isFloatingType(dtype) || operand.complex;
    operand.is_mask = dtype == at::kBool;
    operand.two_per_byte = dtype == at::ScalarType::Float4_e2m1fn_x2;
    operand.dims = arena.copy(sizes.data(), sizes.size());
    operand.rank = static_cast<std::uint32_t>(sizes.size());
    operand.numel = static_cast<std::uint64_t>(cost::product(operand.sizes()));
    operand.bytes = tensor.size() > 2 ? tensor[2].cast<std::uint64_t>() : operand.numel;
    operand.bytes *= c10::elementSize(dtype);
  } else if (py::isinstance<py::list>(value)) {
    const auto items = operands_from(value, arena);
    operand.kind = Operand::Kind::list;
    operand.items = items.data();
    operand.rank = static_cast<std::uint32_t>(items.size());
    for (const Operand& item : items) {
      operand.bytes += item.bytes;
      operand.complex |= item.complex;
    }
  } else if (py::isinstance<py::int_>(value)) {
    const bool is_flag = py::isinstance<py::bool_>(value);
    operand.kind = is_flag ? Operand::Kind::boolean : Operand::Kind::integer;
    operand.integer = value.cast<std::int64_t>();
  } else if (py::isinstance<py::float_>(value)) {
    operand.kind = Operand::Kind::real;
    operand.real = value.cast<double>();
  } else if (py::isinstance<py::str>(value)) {
    const auto text = value.cast<std::string>();
    operand.kind = Operand::Kind::text;
    operand.text = arena.copy(text.data(), text.size());
    operand.rank = static_cast<std::uint32_t>(text.size());
  } else if (!value.is_none()) {
    operand.kind = Operand::Kind::other;
  }
}

std::span<const Operand> operands_from(py::handle values, Arena& arena) {
  const std::size_t count = py::len(values);
  Operand* operands = arena.take<Operand>(count);
  std::size_t index = 0;
  for (const py::handle value : values) fill(*new (operands + index++) Operand, value, arena);
  return {operands, count};
}

// Returns the MACs, FLOPs, bytes and masked MACs of the call and of the forward work that it does
// again, whether they are upper bounds, and the dtype and shapes of its row.
py::object cost_of(const std::string& name, const std::string& overload, const py::list& arguments,
                   const py::list& results) {
  static Arena& arena = *new Arena;  // guarded by the GIL
  arena.reset();
  const auto given = operands_from(arguments, arena);
  const auto found = cost_by_rule(name, overload, given, operands_from(results, arena));
  if (!found) return py::none();
  const auto number = [](Count count) { return py::reinterpret_steal<py::int_>(to_python(count)); };
  const auto counts = [&](const cost::Cost& cost) {
    return py::make_tuple(number(cost.macs), number(cost.other_flops + 2 * cost.macs),
                          number(cost.bytes), number(cost.masked_macs));
  };
  std::optional<std::string> dtype;
  if (found->dtype != kNoDtype) {
    dtype = c10::getDtypeNames(static_cast<at::ScalarType>(found->dtype)).first;
  }
  std::vector<std::vector<std::int64_t>> shapes;
  for (const cost::Sizes sizes : found->shapes) shapes.emplace_back(sizes.begin(), sizes.end());
  return py::make_tuple(counts(found->cost), counts(recomputed_part(found->cost)),
                        found->cost.upper_bound, dtype, shapes);
}

// A share's scope, phase, dtype, whether all of its nodes are counted, and the slot of its cost.
using ShareFields = std::tuple<ScopeId, int, std::optional<std::string>, bool, std::size_t>;

void add_call(Route& route, ScopeId scope, int phase, const std::string& name, bool is_fused,
              bool has_unknown_mask, bool claims_ops, const std::string& device_type,
              const std::vector<ShareFields>& shares) {
  Table& table = route.recording->table;
  const bool counts_ops = route.recording->counts_ops;
  Route::GeneratedCall call{.account = nullptr,
                            .is_fused = is_fused,
                            .has_unknown_mask = has_unknown_mask && counts_ops,
                            .claims_ops = claims_ops,
                            .key = {scope, static_cast<Phase>(phase)},
                            .shares = {}};
  call.account = &table.row(call.key);
  const std::uint8_t device = call.key.device = device_type_named(device_type);
  for (const auto& [its_scope, its_phase, dtype, counted, slot] : shares) {
    Key key{its_scope, static_cast<Phase>(its_phase)};
    key.device = device;
    if (counts_ops) {
      key.op = op_id(name);
      key.accuracy = counted ? Accuracy::exact : Accuracy::uncounted;
      key.dtype = dtype ? static_cast<std::uint8_t>(dtype_named(*dtype)) : kNoDtype;
    } else if (!is_fused || shares.size() == 1) {
      continue;
    }
    Row* row = &table.row(key);
    const bool is_new = std::ranges::count(call.shares, row, &Route::Share::row) == 0;
    call.shares.push_back({key, row, slot, counts_ops && is_new});
    route.slots = std::max(route.slots, slot + 1);
  }
  if (is_fused && counts_ops) {
    const Key whole{scope, call.key.phase, op_id(name), Accuracy::exact, kNoDtype, device};
    call.key = shares.size() == 1 ? call.shares[0].key : whole;
    call.op_row = &table.row(call.key);
  }
  route.calls.push_back(std::move(call));
}

ShareCosts share_costs(const py::list& triples) {
  ShareCosts costs;
  for (const py::handle triple : triples) {
    if (!cost_from_python(triple.ptr(), costs.by_slot.emplace_back())) {
      throw py::error_already_set();
    }
  }
  return costs;
}

// This runs before every generated call, so it avoids the overhead of pybind11.
PyObject* mark(PyObject*, PyObject* number) {
  GeneratedRun::mark(PyLong_AsUnsignedLongLongMask(number));
  Py_RETURN_NONE;
}

PyMethodDef mark_methods[] = {{"mark", mark, METH_O, nullptr}, {}};

}  // namespace

void bind_compiled(py::module_& module) {
  py::class_<ShareCosts, std::shared_ptr<ShareCosts>>(module, "ShareCosts", py::module_local())
      .def(py::init(&share_costs));
  py::class_<Route>(module, "Route", py::module_local())
      .def(py::init<std::shared_ptr<Recording>, std::uint64_t, ScopeId>())
      .def("scope",
           [](Route& self, ScopeId parent, SiteNumber site, bool is_module) {
             const auto kind = is_module ? Site::Kind::module : Site::Kind::region;
             return self.recording->scopes.child(parent, {kind, site});
           })
      .def("add_call", add_call)
      .def("add_calls",
           [](Route& self, ScopeId scope, int phase, std::uint64_t count) {
             const Key key{scope, static_cast<Phase>(phase)};
             self.module_calls.push_back({key, &self.recording->table.row(key), count});
           })
      .def("add_partition",
           [](Route& self, std::size_t begin, std::size_t end) {
             self.partitions.push_back({begin, std::min(end, self.calls.size())});
           })
      .def("add_leaf",
           [](Route& self, std::uintptr_t address, ScopeId scope) {
             if (!self.leaves) self.leaves = std::make_shared<Route::Leaves>();
             self.leaves->emplace(address, scope);
           })
      .def("run", [](Route& self, std::shared_ptr<ShareCosts> costs, py::handle call,
                     py::handle graph, py::handle inputs) {
        if (costs->by_slot.size() < self.slots)
          throw py::value_error("the route has more cost slots than there are costs");
        GeneratedRun run(self, std::move(costs));
        return call(graph, inputs);
      });
  module.def("observed_place", []() -> std::optional<std::pair<ScopeId, int>> {
    const auto place = observed_place();
    if (!place) return std::nullopt;
    return std::pair(place->scope, static_cast<int>(place->phase));
  });
  module.def("count_generated_replay", GeneratedRun::count_replay);
  module.def("cost_of", cost_of);
  module.attr("CALL_BITS") = kCallBits;
  if (PyModule_AddFunctions(module.ptr(), mark_methods) != 0) throw py::error_already_set();
}

}  // namespace flopsx

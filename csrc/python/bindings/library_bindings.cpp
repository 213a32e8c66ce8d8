#include <pybind11/stl.h>

#include <vector>

#include "python/bindings/parts.h"
#include "python/output_shapes.h"
#include "torch/taps/op_call.h"
#include "torch/taps/operands/lengths.h"
#include "torch/taps/tap_registry.h"

namespace py = pybind11;

namespace flopsx {
namespace {

// Returns an undefined tensor for any other value.
at::Tensor tensor_in(py::handle value) {
  using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  c10::TensorImpl* impl = tensor_of(value.ptr());
  return impl ? at::Tensor(Pointer::reclaim_copy(impl)) : at::Tensor();
}

std::span<const cost::Operand> describe_all(const py::list& values, Arena& arena);

// A tuple of a dtype's name and sizes stands for a tensor that is quantized or has another layout.
// Its sizes count values, also for fp4.
void describe_value(cost::Operand& operand, py::handle value, Arena& arena) {
  if (const at::Tensor tensor = tensor_in(value); tensor.defined()) {
    describe(operand, c10::IValue(tensor), arena);
  } else if (py::isinstance<py::tuple>(value)) {
    const auto [name, sizes] = value.cast<std::pair<std::string, std::vector<std::int64_t>>>();
    const at::ScalarType dtype = c10::getStringToDtypeMap().at(name);
    operand.kind = cost::Operand::Kind::tensor;
    operand.dtype = static_cast<std::uint8_t>(dtype);
    operand.dims = arena.copy(sizes.data(), sizes.size());
    operand.rank = static_cast<std::uint32_t>(sizes.size());
    operand.numel = static_cast<std::uint64_t>(cost::product(operand.sizes()));
    operand.bytes = dtype == at::ScalarType::Float4_e2m1fn_x2
                        ? operand.numel / 2
                        : operand.numel * c10::elementSize(dtype);
  } else if (py::isinstance<py::list>(value)) {
    const auto items = describe_all(py::reinterpret_borrow<py::list>(value), arena);
    operand.kind = cost::Operand::Kind::list;
    operand.items = items.data();
    operand.rank = static_cast<std::uint32_t>(items.size());
    for (const cost::Operand& item : items) operand.bytes += item.bytes;
  } else if (py::isinstance<py::bool_>(value)) {
    describe(operand, value.cast<bool>(), arena);
  } else if (py::isinstance<py::int_>(value)) {
    describe(operand, value.cast<std::int64_t>(), arena);
  }
}

// A value that cannot be read becomes a tensor of unknown size.
std::span<const cost::Operand> describe_all(const py::list& values, Arena& arena) {
  const std::size_t count = values.size();
  cost::Operand* operands = arena.take<cost::Operand>(count);
  for (std::size_t index = 0; index < count; ++index) {
    cost::Operand& operand = *new (operands + index) cost::Operand;
    try {
      describe_value(operand, values[index], arena);
    } catch (const std::exception&) {
      operand = {};
      operand.kind = cost::Operand::Kind::tensor;
      operand.layout = cost::Operand::Layout::unknown;
    }
  }
  return {operands, count};
}

// Does for a Python function what a boxed tap does for an op.
class FunctionTap {
 public:
  FunctionTap(const std::string& name, const std::string& arguments)
      : tap_({name, ""}, op_id(name)) {
    tap_.bind(schema_with_names(name, arguments), cost::Rules::builtin().find(name));
  }

  // `operands` has a value for each name that the tap was made with.
  py::object call(py::handle function, const py::tuple& args, const py::dict& kwargs,
                  const py::list& operands, py::handle results_of) const {
    const auto run = [&] { return function(*args, **kwargs); };
    OpCall call(tap_);
    if (!call.is_wanted()) return run();

    // The tensors among the arguments, and the first of each list, tell the device.
    std::vector<at::Tensor> tensors;
    c10::DispatchKeySet keys;
    const auto look = [&](py::handle value) {
      const bool is_list = PyList_Check(value.ptr()) && PyList_GET_SIZE(value.ptr()) != 0;
      at::Tensor tensor = tensor_in(is_list ? PyList_GET_ITEM(value.ptr(), 0) : value);
      if (tensor.defined()) keys = keys | tensors.emplace_back(std::move(tensor)).key_set();
    };
    for (const py::handle value : args) look(value);
    for (const auto [name, value] : kwargs) look(value);
    Survey survey(is_on_accelerator(keys), false);
    for (const at::Tensor& tensor : tensors) survey.look(tensor);
    if (!call.begin(keys, survey)) return run();
    if (!call.has_formula()) {
      py::object result = run();
      call.list();
      return result;
    }

    call.arena().reset();
    const auto arguments = describe_all(operands, call.arena());
    LengthTensors::Tensors given;
    for (std::size_t index = 0; index < given.size(); ++index) {
      if (tap_.lengths[index] < operands.size())
        given[index] = tensor_in(operands[tap_.lengths[index]]);
    }
    const LengthTensors lengths(given, call.arena());
    call.use(lengths);
    call.restart();
    py::object result = run();
    const py::list results = results_of(result);
    if (!call.stop()) return result;
    const auto described = describe_all(results, call.arena());
    // Copying lengths takes a lock that another thread may hold while it needs the GIL.
    std::optional<py::gil_scoped_release> released;
    if (!lengths.on_host()) released.emplace();
    call.count(arguments, described);
    released.reset();
    return result;
  }

 private:
  Tap tap_;
};

// Python makes this call on the main thread, before the program's next statement.
int tap_library_ops(void*) {
  try {
    if (published_recording()) install_library_taps();
  } catch (const std::exception&) {
    // The ops stay pending, for the next module call or step.
  }
  return 0;
}

ScopeId open_regions(const ThreadState& state) {
  return state.thread_recording ? state.thread_recording->stack.top().place.regions : kOutside;
}

}  // namespace

void bind_libraries(py::module_& module) {
  py::class_<FunctionTap>(module, "FunctionTap", py::module_local())
      .def(py::init<const std::string&, const std::string&>())
      .def("call", &FunctionTap::call);
  module.def("would_count_op", [] {
    const ThreadState& state = ThreadState::current();
    return state.observes_ops();
  });
  module.def("is_in_any_region", [] { return open_regions(ThreadState::current()) != kOutside; });
  module.def("is_in_region", [](SiteNumber site) {
    const ThreadState& state = ThreadState::current();
    const ScopeId regions = open_regions(state);
    return regions != kOutside && state.recording()->scopes.without(regions, site) != regions;
  });
  on_library_op = [] {
    if (Py_IsInitialized()) Py_AddPendingCall(tap_library_ops, nullptr);
  };
}

}  // namespace flopsx

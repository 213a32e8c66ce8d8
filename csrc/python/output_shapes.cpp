#include "python/output_shapes.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/TensorImpl.h>
#include <c10/util/SmallVector.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <exception>
#include <vector>

namespace py = pybind11;

namespace flopsx {

// The attribute is read through torch's own class, since a subclass may run any code on attribute
// access.
c10::TensorImpl* tensor_of(PyObject* value) {
  static PyObject *type = nullptr, *address = nullptr;  // guarded by the GIL
  if (!address) {
    const py::object modules = py::reinterpret_borrow<py::object>(PyImport_GetModuleDict());
    type = py::object(modules["torch._C"].attr("TensorBase")).release().ptr();
    address = py::object(py::handle(type).attr("_cdata")).release().ptr();
  }
  if (!PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(type))) return nullptr;
  using Overrides = at::impl::PythonTorchFunctionTLS;
  const auto before = Overrides::get_disabled_state();
  Overrides::set_disabled_state(at::impl::ALL_DISABLED);
  PyObject* number = Py_TYPE(address)->tp_descr_get(address, value, type);
  Overrides::set_disabled_state(before);
  if (!number) throw py::error_already_set();
  return static_cast<c10::TensorImpl*>(
      PyLong_AsVoidPtr(py::reinterpret_steal<py::object>(number).ptr()));
}

namespace {

// An output may hold a whole cache, a million numbers, or itself.
constexpr std::size_t kMostTensors = 8;
constexpr int kMostValues = 64;

struct Walk {
  bool is_done() const { return tensors == kMostTensors || values == kMostValues; }

  void visit(PyObject* value) {
    ++values;
    if (const c10::TensorImpl* tensor = tensor_of(value)) {
      // A nested tensor has no single shape.
      if (tensor->is_nested() || tensor->has_symbolic_sizes_strides()) return;
      const c10::IntArrayRef shape = tensor->sizes_default();
      sizes.push_back(static_cast<std::int64_t>(shape.size()));
      sizes.append(shape.begin(), shape.end());
      ++tensors;
    } else if (PyTuple_Check(value) || PyList_Check(value)) {
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value) && !is_done(); ++i) {
        visit(PySequence_Fast_GET_ITEM(value, i));
      }
    } else if (PyDict_Check(value)) {
      PyObject* item = nullptr;
      for (Py_ssize_t i = 0; !is_done() && PyDict_Next(value, &i, nullptr, &item);) visit(item);
    }
  }

  c10::SmallVector<std::int64_t, 64> sizes;
  std::size_t tensors = 0;
  int values = 0;
};

}  // namespace

void OutputShapes::note(ScopeId scope, PyObject* output) try {
  if (sizes_.contains(scope)) return;
  Walk walk;
  walk.visit(output);
  std::int64_t* kept = pool_.take<std::int64_t>(walk.sizes.size());
  std::copy(walk.sizes.begin(), walk.sizes.end(), kept);
  sizes_[scope] = {kept, walk.sizes.size()};
} catch (const std::exception&) {
  // The module's output shapes stay unknown.
}

PyObject* OutputShapes::by_scope() const {
  // Copied, since making Python objects can start a garbage collection, which can let another
  // thread add to the map.
  const std::vector entries(sizes_.begin(), sizes_.end());
  py::dict found;
  for (const auto& [scope, sizes] : entries) {
    py::list shapes;
    for (auto next = sizes.begin(); next != sizes.end();) {
      py::tuple shape(static_cast<std::size_t>(*next++));
      for (std::size_t i = 0; i < shape.size(); ++i) shape[i] = *next++;
      shapes.append(shape);
    }
    found[py::int_(scope)] = py::tuple(shapes);
  }
  return found.release().ptr();
}

}  // namespace flopsx

#include "python/values.h"

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <utility>
#include <vector>

#include "device/kernels/kernel_names.h"
#include "torch/taps/tap_registry.h"

namespace flopsx {
namespace {

using cost::Operand;

template <class Range, class Convert>
PyObject* tuple_of(const Range& range, Convert convert) {
  PyObject* tuple = PyTuple_New(static_cast<Py_ssize_t>(std::size(range)));
  Py_ssize_t index = 0;
  for (const auto& item : range) {
    PyObject* value = tuple ? convert(item) : nullptr;
    if (!value) {
      Py_XDECREF(tuple);
      return nullptr;
    }
    PyTuple_SET_ITEM(tuple, index++, value);
  }
  return tuple;
}

PyObject* none() { return Py_NewRef(Py_None); }

// Rows share their names, which are made once and kept.
template <class MakeName>
PyObject* cached_name(std::vector<PyObject*>& names, std::size_t index, MakeName make) {
  if (index >= names.size()) names.resize(index + 1);
  if (!names[index]) {
    const std::string name(make());
    names[index] = PyUnicode_DecodeUTF8(name.data(), std::ssize(name), "surrogatepass");
    if (names[index]) PyUnicode_InternInPlace(&names[index]);
  }
  return Py_XNewRef(names[index]);
}

PyObject* dtype_name(std::uint8_t dtype) {
  static auto& names = *new std::vector<PyObject*>;
  if (dtype == kNoDtype) return none();
  return cached_name(names, dtype,
                     [&] { return c10::getDtypeNames(static_cast<c10::ScalarType>(dtype)).first; });
}

PyObject* device_name(std::uint8_t device) {
  static auto& names = *new std::vector<PyObject*>;
  return cached_name(names, device, [&] {
    return c10::DeviceTypeName(static_cast<c10::DeviceType>(device), /*lower_case=*/true);
  });
}

PyObject* shapes_of(Shapes shapes) {
  if (shapes.empty()) return none();
  std::vector<Shapes> operands;
  for (auto start = shapes.begin(); start != shapes.end();) {
    const auto end = std::find(start, shapes.end(), kEndOfOperand);
    operands.emplace_back(start, end);
    start = end + 1;
  }
  return tuple_of(operands, [](Shapes sizes) { return tuple_of(sizes, PyLong_FromLongLong); });
}

PyObject* operand_to_python(const Operand& operand) {
  switch (operand.kind) {
    case Operand::Kind::tensor:
      if (operand.layout >= Operand::Layout::nested) return none();
      return Py_BuildValue("NN", dtype_name(operand.dtype),
                           tuple_of(operand.sizes(), PyLong_FromLongLong));
    case Operand::Kind::dtype:
      return Py_BuildValue("NN", dtype_name(operand.dtype), none());
    case Operand::Kind::list:
      return Py_BuildValue("NN", none(), to_python(operand.list()));
    case Operand::Kind::integer:
      return PyLong_FromLongLong(operand.integer);
    case Operand::Kind::boolean:
      return PyBool_FromLong(operand.integer != 0);
    case Operand::Kind::real:
      return PyFloat_FromDouble(operand.real);
    case Operand::Kind::text:
      return PyUnicode_DecodeUTF8(operand.text, operand.rank, "replace");
    default:
      return none();
  }
}

template <std::size_t kCount>
PyObject* name_of(auto value, const char* const (&names)[kCount]) {
  static auto& known = *new std::vector<PyObject*>;  // one list for each enumeration
  const auto index = static_cast<std::size_t>(value);
  return cached_name(known, index, [&] { return names[index]; });
}

constexpr const char* kPhases[] = {"forward", "backward", "recompute", "optimizer"};
constexpr const char* kAccuracies[] = {"exact", "upper bound", "uncounted", "collective"};
constexpr const char* kSiteKinds[] = {"module", "region", "during"};

// Builds a dictionary of tuples. After a failure, release() returns null.
class Columns {
 public:
  template <class Range, class Convert>
  Columns& add(std::string_view name, const Range& range, Convert convert) {
    PyObject* column = dictionary_ ? tuple_of(range, convert) : nullptr;
    if (!column || PyDict_SetItemString(dictionary_, std::string(name).c_str(), column) != 0) {
      Py_CLEAR(dictionary_);
    }
    Py_XDECREF(column);
    return *this;
  }

  PyObject* release() { return std::exchange(dictionary_, nullptr); }

 private:
  PyObject* dictionary_ = PyDict_New();
};

PyObject* scope_columns(const std::vector<Snapshot::Scope>& scopes) {
  return Columns()
      .add("id", scopes, [](auto& scope) { return PyLong_FromLong(scope.id); })
      .add("parent", scopes, [](auto& scope) { return PyLong_FromLong(scope.parent); })
      .add("kind", scopes, [](auto& scope) { return name_of(scope.site.kind, kSiteKinds); })
      .add("site", scopes, [](auto& scope) { return PyLong_FromLong(scope.site.number); })
      .release();
}

PyObject* row_columns(const Snapshot& snapshot) {
  const auto& labels = snapshot.labels;
  Columns columns;
  columns.add("scope", labels, [](auto& row) { return PyLong_FromLong(row.key.scope); })
      .add("phase", labels, [](auto& row) { return name_of(row.key.phase, kPhases); })
      .add("name", labels, [](auto& row) { return op_name(row.key.op); })
      .add("accuracy", labels, [](auto& row) { return name_of(row.key.accuracy, kAccuracies); })
      .add("dtype", labels, [](auto& row) { return dtype_name(row.key.dtype); })
      .add("device", labels, [](auto& row) { return device_name(row.key.device); })
      .add("shapes", labels, [](auto& row) { return shapes_of(row.shapes); })
      .add("sequence", labels, [](auto& row) {
        return row.sequence ? PyLong_FromUnsignedLongLong(row.sequence) : none();
      });
  for (const auto& [name, values] : snapshot.counts) {
    columns.add(name, values, [](auto& count) { return count ? to_python(*count) : none(); });
  }
  for (const auto& [name, values] : snapshot.times) {
    columns.add(name, values, [](auto& time) { return time ? PyFloat_FromDouble(*time) : none(); });
  }
  return columns.release();
}

bool count_from_python(PyObject* number, Count& count) {
  PyObject* high = PyObject_CallMethod(number, "__rshift__", "i", 64);
  if (!high) return false;
  count = Count{PyLong_AsUnsignedLongLong(high)} << 64;
  Py_DECREF(high);
  if (!PyErr_Occurred()) count |= PyLong_AsUnsignedLongLongMask(number);
  return !PyErr_Occurred();
}

}  // namespace

PyObject* to_python(Count count) {
  const auto high = static_cast<unsigned long long>(count >> 64);
  const auto low = static_cast<unsigned long long>(count);
  if (high == 0) return PyLong_FromUnsignedLongLong(low);
  char digits[33];
  std::snprintf(digits, sizeof digits, "%llx%016llx", high, low);
  return PyLong_FromString(digits, nullptr, 16);
}

PyObject* to_python(std::span<const Operand> operands) {
  return tuple_of(operands, operand_to_python);
}

PyObject* op_name(OpId op) {
  static auto &names = *new std::vector<PyObject*>, &kernels = *new std::vector<PyObject*>;
  if (op >= kFirstKernelName) {
    return cached_name(kernels, op - kFirstKernelName, [&] { return kernel_name_of(op); });
  }
  return op == kNoOp ? none() : cached_name(names, op, [&] { return op_names()[op]; });
}

PyObject* to_python(const Key& key, Shapes shapes) {
  return Py_BuildValue("INNNN", key.scope, name_of(key.phase, kPhases), op_name(key.op),
                       name_of(key.accuracy, kAccuracies), shapes_of(shapes));
}

PyObject* to_python(const Snapshot& snapshot) {
  PyObject* scopes = scope_columns(snapshot.scopes);
  return scopes ? Py_BuildValue("NN", scopes, row_columns(snapshot)) : nullptr;
}

bool cost_from_python(PyObject* triple, cost::Cost& cost) {
  PyObject *macs = nullptr, *flops = nullptr, *bytes = nullptr;
  if (!PyArg_ParseTuple(triple, "OOO", &macs, &flops, &bytes)) return false;
  if (!count_from_python(macs, cost.macs) || !count_from_python(flops, cost.other_flops)) {
    return false;
  }
  cost.other_flops -= 2 * cost.macs;
  return bytes == Py_None || count_from_python(bytes, cost.bytes);
}

}  // namespace flopsx

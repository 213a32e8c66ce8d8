#include "python/user_formulas.h"

#include "python/values.h"
#include "torch/taps/tap.h"

namespace flopsx {
namespace {

PyObject* formula_handler = nullptr;

int raise_again(void* pointer) {
  auto* error = static_cast<PyObject*>(pointer);
  PyErr_SetObject(reinterpret_cast<PyObject*>(Py_TYPE(error)), error);
  Py_DECREF(error);
  return -1;
}

bool call_handler(const Tap& tap, std::span<const cost::Operand> arguments,
                  std::span<const cost::Operand> results, cost::Cost& cost) {
  if (!Py_IsInitialized()) return false;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* answer = PyObject_CallFunction(formula_handler, "ssNN", tap.name.name.c_str(),
                                           tap.name.overload_name.c_str(), to_python(arguments),
                                           to_python(results));
  const bool counted = answer && answer != Py_None && cost_from_python(answer, cost);
  Py_XDECREF(answer);
  if (PyErr_Occurred()) clear_or_defer_error();
  PyGILState_Release(gil);
  return counted;
}

}  // namespace

void clear_or_defer_error() {
  if (PyErr_ExceptionMatches(PyExc_Exception)) return PyErr_Clear();
  PyObject *type = nullptr, *error = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  if (Py_AddPendingCall(raise_again, error) != 0) Py_DECREF(error);
}

void set_formula_handler(PyObject* handler) {
  Py_XSETREF(formula_handler, Py_NewRef(handler));
  user_formula = call_handler;
}

}  // namespace flopsx

#include "python/function_calls.h"

#include <algorithm>
#include <vector>

#include "python/vectorcall.h"
#include "torch/backward/engine.h"

namespace flopsx {
namespace {

struct HookedMethod {
  PyObject* method;
  vectorcallfunc original;
};

std::vector<HookedMethod>& hooked_methods = *new std::vector<HookedMethod>;  // guarded by the GIL

PyObject* observed_backward(PyObject* method, PyObject* const* arguments, std::size_t count,
                            PyObject* keywords) {
  const auto original = std::ranges::find(hooked_methods, method, &HookedMethod::method)->original;
  const Token token = enter_node_code();
  PyObject* result = original(method, arguments, count, keywords);
  leave(token);
  return result;
}

}  // namespace

void hook_function_backward(PyObject* method) {
  auto* function = reinterpret_cast<PyFunctionObject*>(method);
  if (function->vectorcall == observed_backward) return;
  hooked_methods.push_back({Py_NewRef(method), function->vectorcall});
  set_vectorcall(function, observed_backward);
}

void unhook_function_backwards() {
  for (const auto& [method, original] : hooked_methods) {
    set_vectorcall(reinterpret_cast<PyFunctionObject*>(method), original);
    Py_DECREF(method);
  }
  hooked_methods.clear();
}

}  // namespace flopsx

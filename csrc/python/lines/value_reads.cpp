#include "python/lines/value_reads.h"

#include <c10/core/TensorImpl.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <string_view>
#include <utility>

#include "python/output_shapes.h"
#include "torch/scopes/reads.h"

namespace flopsx {
namespace {

constexpr std::array<std::string_view, 10> kMethods{
    "to",       "cpu",     "item",      "tolist",    "numpy",
    "__bool__", "__int__", "__float__", "__index__", "__complex__"};
constexpr std::size_t kTo = 0, kCpu = 1;

PyCFunction originals[kMethods.size()];
// A subclass's __torch_function__ calls the same method again.
thread_local bool is_reading = false;
// Guarded by the GIL. On a GPU, the tensor that cpu() returned would be read without a stall.
c10::weak_intrusive_ptr<c10::StorageImpl> fetched{c10::intrusive_ptr<c10::StorageImpl>()};
std::uint64_t fetched_in_step = 0;

void note_method(std::size_t method, PyObject* self, PyObject* result, PyObject* keywords) try {
  ThreadState& state = ThreadState::current();
  if (!counts_reads(state)) return;
  if (method == kTo && (result == self || !state.recording()->device_status.device_type())) return;
  const c10::TensorImpl* tensor = tensor_of(self);
  if (!tensor || tensor->is_python_dispatch() || tensor->is_meta()) return;
  if (method == kTo) {
    const c10::TensorImpl* copy = tensor_of(result);
    if (tensor->is_cpu() || !copy || copy->is_python_dispatch() || !copy->is_cpu()) return;
    if (keywords && PyDict_GetItemString(keywords, "non_blocking") == Py_True) return;
  }
  if (const c10::Storage& storage = tensor->unsafe_storage(); storage && tensor->is_cpu()) {
    const std::uint64_t step = state.recording()->lines->steps();
    if (method == kCpu) {
      fetched = storage.getWeakStorageImpl();
      fetched_in_step = step;
    } else if (fetched_in_step == step &&
               fetched._unsafe_get_target() == storage.unsafeGetStorageImpl()) {
      return;
    }
  }
  note_read(state, !tensor->is_cpu());
} catch (const std::exception&) {
  // The method has succeeded, and a missing count must not change that.
}

template <std::size_t kMethod, class... Keywords>
PyObject* watched(PyObject* self, PyObject* arguments, Keywords... keywords) {
  using Function = PyObject* (*)(PyObject*, PyObject*, Keywords...);
  const auto original = reinterpret_cast<Function>(reinterpret_cast<void*>(originals[kMethod]));
  if (!is_armed() || is_reading) return original(self, arguments, keywords...);
  is_reading = true;
  const auto done = c10::make_scope_exit([] { is_reading = false; });
  PyObject* result = original(self, arguments, keywords...);
  PyObject* given = nullptr;
  ((given = keywords), ...);
  if (result) note_method(kMethod, self, result, given);
  return result;
}

template <std::size_t kMethod>
void watch(PyObject* type, bool on) {
  PyObject* method = PyObject_GetAttrString(type, kMethods[kMethod].data());
  if (!method) return PyErr_Clear();
  PyMethodDef* definition = Py_IS_TYPE(method, &PyMethodDescr_Type)
                                ? reinterpret_cast<PyMethodDescrObject*>(method)->d_method
                                : nullptr;
  Py_DECREF(method);
  if (!definition) return;
  void* own = definition->ml_flags == METH_NOARGS ? reinterpret_cast<void*>(watched<kMethod>)
              : definition->ml_flags == (METH_VARARGS | METH_KEYWORDS)
                  ? reinterpret_cast<void*>(watched<kMethod, PyObject*>)
                  : nullptr;
  if (!own || on == (reinterpret_cast<void*>(definition->ml_meth) == own)) return;
  if (on) originals[kMethod] = definition->ml_meth;
  definition->ml_meth = on ? reinterpret_cast<PyCFunction>(own) : originals[kMethod];
}

}  // namespace

void watch_value_reads(PyObject* type, bool on) {
  [&]<std::size_t... kMethod>(std::index_sequence<kMethod...>) {
    (watch<kMethod>(type, on), ...);
  }(std::make_index_sequence<kMethods.size()>());
}

}  // namespace flopsx

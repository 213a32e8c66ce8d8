// The shapes of the tensors that modules returned, read without running any Python code.
#pragma once

#include <Python.h>
#include <c10/core/TensorImpl.h>

#include <cstdint>
#include <memory_resource>
#include <span>
#include <unordered_map>

#include "core/pool.h"
#include "core/table.h"

namespace flopsx {

// Returns a tensor's TensorImpl, or null for other values. Needs the GIL.
c10::TensorImpl* tensor_of(PyObject* value);

// Needs the GIL.
class OutputShapes {
 public:
  // Records the shapes in `output`, unless the scope already has shapes. It looks into tuples,
  // lists and dictionaries, keeps no reference, and leaves no Python error set.
  void note(ScopeId scope, PyObject* output);

  // A new dictionary with a tuple of shapes for each scope.
  PyObject* by_scope() const;

 private:
  Pool pool_;
  // Each tensor is stored as its rank followed by its sizes.
  std::pmr::unordered_map<ScopeId, std::span<const std::int64_t>> sizes_{&pool_};
};

}  // namespace flopsx

// Replaces the C entry point of a Python function, which adds no frame and keeps its identity.
#pragma once

#include <Python.h>

namespace flopsx {

inline void set_vectorcall(PyFunctionObject* function, vectorcallfunc call) {
#if PY_VERSION_HEX >= 0x030C0000
  PyFunction_SetVectorcall(function, call);
#else
  function->vectorcall = call;
#endif
}

}  // namespace flopsx

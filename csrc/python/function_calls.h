// Sees the backward of every custom autograd function that is written in Python.
#pragma once

#include <Python.h>

namespace flopsx {

// Replaces the C entry point of a method of BackwardCFunction. Both functions need the GIL.
void hook_function_backward(PyObject* method);
void unhook_function_backwards();

}  // namespace flopsx

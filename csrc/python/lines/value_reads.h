// Counts the calls of a tensor's methods that give Python its values, such as item() and tolist().
//
// On a CPU most of them dispatch no op. Their C functions are replaced, so the methods stay the
// objects that torch.compile and tensor subclasses know.
#pragma once

#include <Python.h>

namespace flopsx {

// Needs the GIL. `type` is torch._C.TensorBase.
void watch_value_reads(PyObject* type, bool on);

}  // namespace flopsx

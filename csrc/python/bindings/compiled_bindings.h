// The Python interface to the following of generated code.
#pragma once

#include <pybind11/pybind11.h>

namespace flopsx {

void bind_compiled(pybind11::module_& module);

}  // namespace flopsx

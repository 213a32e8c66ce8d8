// The Python interface to the profiling of Inductor's generated code.
#pragma once

#include <pybind11/pybind11.h>

namespace flopsx {

void bind_compiled(pybind11::module_& module);

}  // namespace flopsx

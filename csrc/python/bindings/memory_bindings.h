// The Python interface to allocation tracking.
#pragma once

#include <pybind11/pybind11.h>

namespace flopsx {

void bind_memory(pybind11::module_& module);

}  // namespace flopsx

// The Python interface to the following of allocations.
#pragma once

#include <pybind11/pybind11.h>

namespace flopsx {

void bind_memory(pybind11::module_& module);

}  // namespace flopsx

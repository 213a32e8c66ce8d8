// The Python interface for counting other libraries' functions, which bypass the dispatcher, as
// ops.
#pragma once

#include <pybind11/pybind11.h>

namespace flopsx {

void bind_libraries(pybind11::module_& module);

}  // namespace flopsx

// The part of the Python interface that times steps.
#pragma once

#include <pybind11/pybind11.h>

namespace flopsx {

void bind_steps(pybind11::module_& module);

}  // namespace flopsx

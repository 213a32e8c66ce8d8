// The Python interface to the timeline, and to the names of `record_function` ranges.
#pragma once

#include <pybind11/pybind11.h>

namespace flopsx {

void bind_timeline(pybind11::module_& module);

}  // namespace flopsx

// The Python interface to device graphs, streams and kernel records.
#pragma once

#include <pybind11/pybind11.h>

namespace flopsx {

void bind_device(pybind11::module_& module);

}  // namespace flopsx

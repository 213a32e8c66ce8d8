// The Python interface for what a whole job needs: its state in a hang, and its end by a signal.
#pragma once

#include <pybind11/pybind11.h>

namespace flopsx {

void bind_jobs(pybind11::module_& module);

}  // namespace flopsx

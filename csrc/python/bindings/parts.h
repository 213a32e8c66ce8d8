// The parts of the extension's Python interface. Each is in a file of its own.
#pragma once

#include <pybind11/pybind11.h>

namespace flopsx {

// Takes over a new reference, or throws the error that Python has set if there is none.
inline pybind11::object steal_or_throw(PyObject* object) {
  if (!object) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(object);
}

// For the profiling of Inductor's generated code.
void bind_compiled(pybind11::module_& module);
// For device graphs, streams and kernel records.
void bind_device(pybind11::module_& module);
// For what a whole job needs: its state in a hang, and its end by a signal.
void bind_jobs(pybind11::module_& module);
// For counting other libraries' functions, which bypass the dispatcher, as ops.
void bind_libraries(pybind11::module_& module);
// For source lines.
void bind_lines(pybind11::module_& module);
// For allocation tracking.
void bind_memory(pybind11::module_& module);
// For the times of steps.
void bind_steps(pybind11::module_& module);
// For the timeline, and the names of `record_function` ranges.
void bind_timeline(pybind11::module_& module);

}  // namespace flopsx

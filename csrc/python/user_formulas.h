// Calls the cost formulas that users write in Python.
#pragma once

#include <Python.h>

namespace flopsx {

// handler(name, overload, arguments, results) returns (macs, flops, bytes or None), or None if the
// op is to be listed as uncounted. Needs the GIL.
void set_formula_handler(PyObject* handler);

// Clears the error of Python code that ran within an op. Ctrl-C, or an exit from a signal handler,
// is the user's and cannot be thrown through their op, so it is raised again at the next chance.
void clear_or_defer_error();

}  // namespace flopsx

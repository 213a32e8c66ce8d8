// Lets the agent hand over its profile before SIGTERM or SIGHUP ends the process.
//
// Python does not know of this handler, so the program still finds the default action there, and
// replaces it as usual. The process always dies of the same signal, at the latest after a few
// seconds.
#pragma once

#include <Python.h>

namespace flopsx {

// Has the main thread call `on_signal` in place of the default action, where that is the action
// now. The function ends with resume_fatal_signal(). Needs the GIL.
void delay_fatal_signals(PyObject* on_signal);

// Another thread should poll this, since the main thread may be in native code.
bool has_fatal_signal();
void resume_fatal_signal();

}  // namespace flopsx

// Lets the dispatcher skip the typed taps while nothing is observed, so that they cost nothing.
//
// Each op has a mask of the dispatch keys that it does not skip, and this turns BackendSelect off
// in that mask. The tap stays registered, so a thread that is dispatching meanwhile may take either
// path.
// Call these with the GIL, which keeps out registrations from Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace flopsx {

// `tap` has just been registered for `op`, and must stay alive.
void allow_bypass(const c10::OperatorHandle& op, const c10::KernelFunction& tap);
// Call this before the taps are removed.
void forget_bypasses();
void bypass_taps(bool on);

}  // namespace flopsx

// Lets the dispatcher skip the typed taps while nothing is observed, so that they cost nothing.
//
// Each op has a mask of the keys at which it has work to do, and this turns BackendSelect off in
// it. The kernel stays where it is, so a thread that is dispatching meanwhile may take either way.
// Call these with the GIL, which keeps out registrations from Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace flopsx {

// `tap` has just been registered for `op`, and must stay alive.
void allow_bypass(const c10::OperatorHandle& op, const c10::KernelFunction& tap);
// Before the taps are removed.
void forget_bypasses();
void bypass_taps(bool on);

}  // namespace flopsx

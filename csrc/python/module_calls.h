// Sees every module call, without a Python frame and without touching any module.
//
// Every call passes through one Python function, Module._call_impl. Its function object stays as it
// is, but the C entry point through which Python calls it (its vectorcall) is replaced. So
// tracebacks, hooks, copies and pickles are unchanged, and torch.compile, which reads the
// function's bytecode and guards on its identity, cannot tell.
#pragma once

#include <Python.h>

#include <memory>

#include "python/output_shapes.h"

namespace flopsx {

// `listener` has these methods, which are only called on the rare paths:
//   site_of(module, caller_site)          for a module that has no site yet. Returns the site's
//                                         number, whether the module is TorchScript, and for how
//                                         many calls to record its output shapes in `shapes`
//   has_one_place(site) -> bool           for a module that is called in many contexts
//   on_new_ops()                          when ops have been defined since taps were installed
//   on_outermost(site, args, kwargs)      before each call from outside any module, if watched,
//                                         and then in skipped steps too
// All of these functions need the GIL.
void hook_module_calls(PyObject* function, PyObject* listener,
                       std::shared_ptr<OutputShapes> shapes);
void unhook_module_calls();
void watch_outermost_calls(bool on);

// How many module calls have been observed in this process.
unsigned long long module_call_count();

// The count at the last call of a site's module, or 0 if it has had no call since the hook was set.
unsigned long long last_call_of(int site);

}  // namespace flopsx

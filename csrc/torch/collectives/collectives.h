// Collectives and point-to-point calls. Each has a row, which also takes the time of any later wait
// for it. The row's two shapes are the size of its process group and the bytes of that group's
// name.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/operator_name.h>

#include <optional>

#include "torch/scopes/scopes.h"

namespace flopsx {

// The tap of an op that communicates or waits. Other ops have none here.
std::optional<c10::KernelFunction> collective_tap(const c10::OperatorName& name);

// Begins a wait for the c10d::Work at this address, which is compared and never followed.
Token enter_wait(const void* work);

// Begins a wait that names no Work, as FSDP's for a stream. It goes to the last collective of the
// current module.
Token enter_wait_in_scope();

// Around a call that both starts broadcasts and waits for them in C++, as DDP's for its buffers.
Token enter_broadcasts(std::int64_t group_size, const std::string& group_name);

// The calls that this thread has just coalesced are launched now, and make one Work of their own.
// The last of them stands for all.
Token enter_coalesced();
void note_coalesced(const void* work);

// Work done for an earlier or later scope, in the current phase, as when FSDP prefetches.
Token enter_on_behalf(ScopeId scope);

}  // namespace flopsx

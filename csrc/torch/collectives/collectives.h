// Taps for collectives and point-to-point calls. Each call has a row, which is also charged the
// time of any later wait for it. The row's two shapes hold the size of the process group and the
// bytes of the group's name.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/operator_name.h>

#include <optional>

#include "torch/scopes/scopes.h"

namespace flopsx {

// Returns the tap of an op that communicates or waits, or nothing for any other op.
std::optional<c10::KernelFunction> collective_tap(const c10::OperatorName& name);

// Begins a wait for the c10d::Work at this address, which is never dereferenced.
Token enter_wait(const void* work);

// Begins a wait that has no Work, such as FSDP's wait for a stream. The time goes to the current
// module's last collective.
Token enter_wait_in_scope();

// Begins a call that both starts broadcasts and waits for them in C++, as DDP does for buffers.
Token enter_broadcasts(std::int64_t group_size, const std::string& group_name);

// For the launch of the collectives that this thread has just coalesced, and the single Work that
// results. The time of both goes to the row of the last of those collectives.
Token enter_coalesced();
void note_coalesced(const void* work);

// Begins work for another scope in the current phase, as when FSDP prefetches parameters.
Token enter_on_behalf(ScopeId scope);

}  // namespace flopsx

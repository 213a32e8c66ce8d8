// Receives accelerators' allocations. Their allocators report to whatever is in the thread-local
// slot of torch.profiler, and autograd hands that slot on to its worker threads.
#pragma once

namespace flopsx::memory {

// Starts listening if a ledger is tracking allocations, and stops otherwise. If torch.profiler is
// in the slot, it stays there and still gets all of its reports.
void listen_on_this_thread();

// Frees this thread's slot, since torch.profiler refuses to start while the slot is taken.
void leave_slot();

// Whether any thread still has a listener. A thread can only free its own slot, so some may remain
// after a stop.
bool is_in_any_slot();

}  // namespace flopsx::memory

// Charges a read of a tensor's values to the calling thread's line.
#pragma once

#include "torch/thread/state.h"

namespace flopsx {

inline bool counts_reads(const ThreadState& state) {
  return state.observes() && state.recording()->lines;
}

[[gnu::noinline]] inline void note_read(const ThreadState& state, bool is_on_device) {
  LineLog& lines = *state.recording()->lines;
  const Caller caller = lines.here();
  if (!is_on_device && caller.keeps_to_host) return;
  const ScopeId scope = state.thread_recording->stack.top().place.scope;
  lines.add({caller.line, scope}, {.host_reads = !is_on_device, .device_reads = is_on_device});
}

}  // namespace flopsx

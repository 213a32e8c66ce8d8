// A stream's wait for another stream, which is neither an op's time nor waiting for the host.
#pragma once

#include "torch/scopes/scopes.h"

namespace flopsx {

// The wait is enqueued between this and leave().
inline Token enter_stream_wait() {
  ThreadState& state = ThreadState::current();
  // Within an op or a collective, the wait is part of that call's time.
  if (!state.observes_ops()) return 0;
  if (state.thread_recording->stack.top().communicates) return 0;
  Frame frame = continuing_frame(state);
  frame.spans_device = false;
  const Token token = enter(state, frame);
  state.thread_recording->timer().interrupt();
  return token;
}

}  // namespace flopsx

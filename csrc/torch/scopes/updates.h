// Puts the work between a backward pass and the end of the update into the optimizer phase.
#pragma once

#include "torch/scopes/scopes.h"
#include "torch/taps/operands/describe.h"
#include "torch/taps/tap.h"

namespace flopsx {

// Whether is_update() has to be asked about an op in this frame.
inline bool may_update(const ThreadRecording& thread_recording, const Frame& top) {
  return thread_recording.update.stage() != UpdateWatch::Stage::none &&
         top.place.phase == Phase::forward;
}

// Call this for each such op, since every op moves the thread's UpdateWatch on.
bool is_update(ThreadState& state, const Tap& tap, const Survey& survey);

// Whether the thread is amid an update, as when clipping sums a norm over the ranks.
bool is_amid_update(ThreadState& state);

// Opens a frame in the optimizer phase, for code that is known to be part of the update.
Token enter_update();

}  // namespace flopsx

// Captures of device graphs, and their replays.
#pragma once

#include <memory>

#include "recording/captured_graph.h"
#include "torch/scopes/scopes.h"

namespace flopsx {

// Records a graph capture that has just begun on this thread's current stream. Returns null if that
// stream is not capturing.
std::shared_ptr<CapturedGraph> begin_capture(bool follows_nodes);

// Call this just before the capture ends.
void end_capture(CapturedGraph& graph);

// The replay is listed as the op `op`. Without the graph that was captured, it is uncounted.
Token enter_replay(OpId op, CapturedGraph* graph);

// Returns the table that counts work during a graph capture, or null if this recording did not see
// the capture begin.
Table* capturing_table(ThreadState& state);

}  // namespace flopsx

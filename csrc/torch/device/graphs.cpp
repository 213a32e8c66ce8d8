#include "torch/device/graphs.h"

#include "torch/thread/facts.h"

namespace flopsx {

std::shared_ptr<CapturedGraph> begin_capture(bool follows_nodes) {
  ThreadState& state = ThreadState::current();
  if (!state.observes()) return nullptr;
  const auto stream = state.thread_recording->capture.likely_target().captured_stream;
  if (!stream) return nullptr;
  const Place place = continuing_frame(state).place;
  auto graph = state.recording()->begin_capture(*stream, {place.scope, place.phase}, follows_nodes);
  state.thread_recording->stack.join_capture(graph);
  return graph;
}

void end_capture(CapturedGraph& graph) {
  graph.close();
  if (ThreadRecording* thread_recording = ThreadState::current().thread_recording)
    thread_recording->stack.join_capture(nullptr);
}

Table* capturing_table(ThreadState& state) {
  ScopeStack& stack = state.thread_recording->stack;
  if (!stack.open_capture()) stack.join_capture(state.recording()->latest_capture());
  if (CapturedGraph* graph = stack.open_capture()) return &graph->table;
  state.recording()->captured_ops.add(1);
  return nullptr;
}

Token enter_replay(OpId op, CapturedGraph* graph) {
  const Token token = enter_opaque(op, graph ? std::optional(cost::Cost{}) : std::nullopt);
  if (token == 0) return 0;
  ThreadState& state = ThreadState::current();
  ScopeStack& stack = state.thread_recording->stack;
  if (stack.open_capture()) return token;
  const GraphNodes* nodes = nullptr;
  if (graph) {
    Recording& recording = *state.recording();
    const Replay& replay =
        graph->replay_at({stack.top().place.scope, stack.top().place.phase}, recording.table,
                         recording.scopes, [&](GraphNodes all) { return recording.keep(all); });
    replay.count();
    nodes = replay.nodes;
  }
  stack.timer().follow_graph(nodes);
  return token;
}

}  // namespace flopsx

#include "recording/captured_graph.h"

#include <unordered_map>

namespace flopsx {

void Replay::count() const {
  for (const auto& [captured, row] : rows) {
    for_each_metric([&](auto, Unit unit, auto field) {
      if (unit != Unit::count) return;
      if (const auto amount = std::optional((captured->*field).load()); amount && *amount) {
        (row->*field).add(*amount);
      }
    });
  }
}

void CapturedGraph::assign_new_nodes(const Launcher& launcher) {
  if (!follows_nodes_ || !is_open()) return;
  status_.attempt([&] {
    if (const std::size_t count = streams_.captured_nodes(stream_); count > nodes_.size()) {
      nodes_.resize(count, launcher);
    }
  });
}

void CapturedGraph::close() {
  const std::lock_guard lock(mutex_);
  assign_new_nodes(current_);
  is_open_ = false;
}

void CapturedGraph::follow(const Launcher& launcher) {
  const std::lock_guard lock(mutex_);
  assign_new_nodes(current_);
  current_ = launcher;
}

void CapturedGraph::end_op(Row& row) {
  const std::lock_guard lock(mutex_);
  assign_new_nodes({current_.scope, current_.phase, &row});
}

GraphNodes CapturedGraph::resolve(Replay& replay, const Launcher& place, Table& into,
                                  ScopeTree& scopes) const {
  const auto move = [&](ScopeId& scope, Phase& phase) {
    scope = scopes.graft(scope, origin_.scope, place.scope);
    if (phase == origin_.phase) phase = place.phase;
  };
  std::unordered_map<const Row*, Row*> moved;
  Table::Cursor cursor;
  table.for_each([&](Key key, const Row& captured) {
    move(key.scope, key.phase);
    // A module that replays its own graph has had its call counted already.
    if (key.op == kNoOp && key.scope == place.scope) return;
    Row& row = captured.shapes.empty() ? into.row(key) : into.row(key, captured.shapes, cursor);
    replay.rows.emplace_back(&captured, moved[&captured] = &row);
  });
  GraphNodes nodes = nodes_;
  for (Launcher& node : nodes) {
    move(node.scope, node.phase);
    node.row = moved[node.row];
  }
  return nodes;
}

}  // namespace flopsx

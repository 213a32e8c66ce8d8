// What ran while a device graph was being captured, to be counted at each of its replays.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "core/scope_tree.h"
#include "core/table.h"
#include "device/device_status.h"
#include "device/time_source.h"

namespace flopsx {

// The rows that one replay adds to, for one place that it is replayed in.
struct Replay {
  std::vector<std::pair<const Row*, Row*>> rows;
  const GraphNodes* nodes = nullptr;

  void count() const;
};

class CapturedGraph {
 public:
  // `follows_nodes` records the launcher of each graph node, which only kernel records need.
  CapturedGraph(Streams& streams, DeviceStatus& status, const StreamId& stream,
                const Launcher& origin, bool follows_nodes)
      : streams_(streams),
        status_(status),
        stream_(stream),
        origin_(origin),
        follows_nodes_(follows_nodes),
        current_(origin) {}

  bool is_open() const { return is_open_.load(std::memory_order_relaxed); }
  void close();

  // Assigns the graph nodes that are captured from now on to `launcher`.
  void follow(const Launcher& launcher);
  // Assigns the nodes captured since follow() to the op that has just ended, whose row is now
  // known.
  void end_op(Row& row);

  // Returns the rows that a replay in `place` adds to. Needs the GIL. `keep` stores the nodes'
  // launchers, which have to outlive the graph.
  template <class Keep>
  const Replay& replay_at(const Launcher& place, Table& into, ScopeTree& scopes, Keep keep) {
    const auto [entry, is_new] = replays_.try_emplace({place.scope, place.phase});
    if (is_new) entry->second.nodes = keep(resolve(entry->second, place, into, scopes));
    return entry->second;
  }

  // Captured ops are counted here instead of in the recording's table.
  Table table{16};

 private:
  void assign_new_nodes(const Launcher& launcher);
  GraphNodes resolve(Replay& replay, const Launcher& place, Table& into, ScopeTree& scopes) const;

  Streams& streams_;
  DeviceStatus& status_;
  const StreamId stream_;
  const Launcher origin_;
  const bool follows_nodes_;
  std::atomic<bool> is_open_{true};
  std::mutex mutex_;  // autograd's threads take part in a capture
  Launcher current_;
  GraphNodes nodes_;
  std::map<std::pair<ScopeId, Phase>, Replay> replays_;
};

}  // namespace flopsx

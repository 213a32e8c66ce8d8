// Follows Inductor's generated code from one call to the next. The code calls mark() before each.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "torch/scopes/scopes.h"

namespace flopsx {

// The costs of a route's shares, for one set of input sizes.
struct ShareCosts {
  std::vector<cost::Cost> by_slot;
};

// The rows that each call of one compiled graph is charged to, for one calling scope and phase.
//
// A run only counts how often each call ran, and the costs reach the table when it is read. The GIL
// guards those counts.
class Route {
 public:
  // One module's part of a call. `slot` is the index of its cost in ShareCosts.
  struct Share {
    Key key;
    Row* row;
    std::size_t slot;
    bool counts_call;  // false for an account, and for a row that an earlier share has too
  };

  // A call that passes the dispatcher is counted by its tap. It has shares only for replays of a
  // device graph, which pass no tap.
  struct GeneratedCall {
    Row* account;
    Row* op_row = nullptr;  // is charged the time, if ops are listed
    bool is_fused = false;
    bool has_unknown_mask = false;
    bool claims_ops = false;  // its shares cover the dispatcher ops that it runs
    std::uint64_t tally = 0;
    Key key;  // the key of `op_row` if that is set, or else of `account`
    std::vector<Share> shares;
  };

  struct ModuleCalls {
    Key key;
    Row* account;
    std::uint64_t count;
  };

  // A range of calls that are captured into one device graph.
  struct Partition {
    std::size_t begin, end;
  };

  using Leaves = std::unordered_map<std::uintptr_t, ScopeId>;

  Route(std::shared_ptr<Recording> recording, std::uint64_t code, ScopeId base)
      : recording(std::move(recording)), code(code), base(base) {}
  ~Route();

  // Adds every route's pending counts to its table. Call it before a table is read.
  static void settle_all();

  const std::shared_ptr<Recording> recording;
  const std::uint64_t code;
  const ScopeId base;
  std::size_t slots = 0;
  std::vector<GeneratedCall> calls;
  std::vector<Partition> partitions;
  std::vector<ModuleCalls> module_calls;
  std::shared_ptr<Leaves> leaves;  // of a backward graph: the scope of each parameter, by address

 private:
  friend class GeneratedRun;

  void tally_at(const std::shared_ptr<const ShareCosts>& costs) {
    if (costs != costs_) [[unlikely]] {
      change_costs(costs);
    }
  }
  [[gnu::noinline]] void change_costs(const std::shared_ptr<const ShareCosts>& costs);
  void settle();

  std::shared_ptr<const ShareCosts> costs_;  // the costs that the pending counts refer to
  std::uint64_t runs_ = 0;
};

// A mark has the code's number in its high bits, and an index in its low kCallBits. The indices
// name the calls, then the partitions. Any larger index means that no call is running.
inline constexpr unsigned kCallBits = 24;

// One run of a compiled graph. While it lives, the code's marks move this thread from one generated
// call's scope to the next. In a step that is not observed, it only follows what is captured into a
// device graph.
class GeneratedRun {
 public:
  GeneratedRun(Route& route, std::shared_ptr<const ShareCosts> costs);
  ~GeneratedRun();

  GeneratedRun(const GeneratedRun&) = delete;
  GeneratedRun& operator=(const GeneratedRun&) = delete;

  // The marks of other code are ignored.
  static void mark(std::uint64_t number);

  // Counts the replay of a device graph whose capture was not seen. Returns false unless the graph
  // is known to hold the running generated code.
  static bool count_replay();

 private:
  void move_to(std::size_t index);
  [[gnu::noinline]] void capture(ThreadState& state, const Route::GeneratedCall& call);
  void end_call();
  void release_ops(ThreadState& state);

  Route& route_;
  const std::shared_ptr<const ShareCosts> costs_;
  GeneratedRun* const outer_;
  Frame frame_;
  std::size_t index_ = -1;
  bool is_observed_ = false;
  bool in_call_ = false;
  bool claims_ops_ = false;
};

// A single autograd node makes the gradients of all the modules in a compiled graph. After such a
// node, this returns the scope of a parameter that it has made a gradient for.
std::optional<ScopeId> scope_of_compiled_leaf(const Recording& recording, int task,
                                              const void* leaf);

// Where this thread's work is charged now. Empty if it is not observed.
std::optional<Place> observed_place();

}  // namespace flopsx

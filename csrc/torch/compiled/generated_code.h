// Follows a compiler's generated code from one call to the next, as each is announced by mark().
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

// Where each call of one piece of generated code is charged, when it runs in one place.
//
// A run only tallies its stops, and the counts reach the table when it is read. The GIL guards
// them.
class Route {
 public:
  // One module's part of a call. `slot` finds its cost among those of the run.
  struct Share {
    Key key;
    Row* row;
    std::size_t slot;
  };

  // An op is counted by its tap, and has shares only for replays, which pass none.
  struct GeneratedCall {
    Row* account;
    Row* kernel = nullptr;  // takes the time, if ops are listed
    bool is_fused = false;
    std::uint64_t tally = 0;
    Key key;  // of `kernel`, or else of `account`
    std::vector<Share> shares;
  };

  struct ModuleCalls {
    Key key;
    Row* account;
    std::uint64_t count;
  };

  // Stops that are captured into one device graph.
  struct Partition {
    std::size_t begin, end;
  };

  using Leaves = std::unordered_map<std::uintptr_t, ScopeId>;

  Route(std::shared_ptr<Recording> recording, std::uint64_t code, ScopeId base)
      : recording(std::move(recording)), code(code), base(base) {}
  ~Route();

  // To be called before a table is read.
  static void settle_all();

  const std::shared_ptr<Recording> recording;
  const std::uint64_t code;
  const ScopeId base;
  std::size_t slots = 0;
  std::vector<GeneratedCall> stops;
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

  std::shared_ptr<const ShareCosts> costs_;  // of what has been tallied
  std::uint64_t runs_ = 0;
};

// A mark is the number of its code, and below that an index: of a stop, or past those of a
// partition that is about to be called, or past those of nothing.
inline constexpr unsigned kCallBits = 24;

// While it lives, the marks of the route's code on this thread move from stop to stop. In a step
// that is not observed, it only follows what is captured into a device graph.
class GeneratedRun {
 public:
  GeneratedRun(Route& route, std::shared_ptr<const ShareCosts> costs);
  ~GeneratedRun();

  GeneratedRun(const GeneratedRun&) = delete;
  GeneratedRun& operator=(const GeneratedRun&) = delete;

  // The marks of other code are ignored.
  static void mark(std::uint64_t number);

  // For a device graph whose capture was not seen. False unless it stands for generated code.
  static bool count_replay();

 private:
  void move_to(std::size_t index);
  [[gnu::noinline]] void capture(ThreadState& state, const Route::GeneratedCall& stop);
  void end_call();

  Route& route_;
  const std::shared_ptr<const ShareCosts> costs_;
  GeneratedRun* const outer_;
  Frame frame_;
  std::size_t index_ = -1;
  bool is_observed_ = false;
  bool in_call_ = false;
};

// One node makes the gradients of all the modules in a compiled graph. This is the scope of the
// parameter whose gradient is being accumulated, if that node was such a one.
std::optional<ScopeId> scope_of_compiled_leaf(const Recording& recording, int task);

// Where this thread's work is charged now. Empty if it is not observed.
std::optional<Place> observed_place();

}  // namespace flopsx

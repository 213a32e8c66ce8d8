// Entering and leaving scopes on the calling thread: modules, regions, and other ranges of work.
#pragma once

#include <cstdint>
#include <optional>

#include "cost/rule.h"
#include "recording/scope_stack.h"
#include "torch/thread/state.h"

namespace flopsx {

// Names a frame for leave(). Zero means that nothing was entered, and is ignored.
using Token = std::uint64_t;

// A frame that continues what this thread is doing, for the caller to adjust. Needs
// `state.thread_recording`.
Frame continuing_frame(ThreadState& state);

// Pushes the frame, after giving it an account and a token if it lacks them.
Token enter(ThreadState& state, Frame& frame);
void leave(Token token);
void leave_on(ThreadState& state, Token token);

// Saves two look-ups when a module is called again from the same scope.
struct ModuleEntryCache {
  // With this many calling contexts, it pays to ask whether the module has one place in the model.
  static constexpr std::uint8_t kManyContexts = 8;

  Row* account = nullptr;
  ScopeId parent = kOutside;
  ScopeId scope = kOutside;
  Phase phase = Phase::forward;
  std::uint8_t contexts = 0;  // stops at kManyContexts, until Python has answered
  bool has_one_place = false;
  bool has_child_weights = false;
};

// False while a compiler or a tracer is the one that calls modules.
bool runs_the_program(const ThreadState& state);
Token enter_module(ThreadState& state, SiteNumber site, ModuleEntryCache& cache);
Token enter_region(SiteNumber site);
// Enters a region again after its task was suspended. That counts no call.
Token resume_region(SiteNumber site);

// For `record_function` ranges, which have their own tokens. Scopes that are still open inside a
// range when it ends continue without its region, as they must when two generators take turns.
Token enter_region_as(SiteNumber site, Token token);
void leave_range(Token token);

// Puts all that this thread does from now on into the region of excluded work, or takes it out
// again. Unlike an entered region, this one need not nest with the thread's other scopes.
void set_excluded(SiteNumber region, bool on);

// Checkpointing saves current_scope() in forward, and passes it to enter_recompute() in backward.
std::optional<ScopeId> current_scope();
Token enter_recompute(ScopeId scope);

// Work whose kernels bypass the dispatcher. It is timed as a whole and listed as the op `op`: with
// the given cost, or else as uncounted.
Token enter_opaque(OpId op, const std::optional<cost::Cost>& declared);

// What a compiler or flopsx itself runs is not the user's program: it is neither counted nor timed.
Token mute();
void unmute(Token token);

}  // namespace flopsx

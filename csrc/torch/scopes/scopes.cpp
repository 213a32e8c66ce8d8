#include "torch/scopes/scopes.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "torch/backward/passes.h"
#include "torch/device/graphs.h"
#include "torch/thread/facts.h"

namespace flopsx {
namespace {

Token push(ThreadState& state, Frame& frame) {
  ThreadRecording& thread_recording = *state.thread_recording;
  if (frame.token == 0) frame.token = thread_recording.stack.new_token();
  thread_recording.stack.push(frame, next_node_number(), clock::now());
  return frame.token;
}

// Publishes this thread's open regions to the workers that run its backward pass.
void publish_regions(ThreadRecording& thread_recording) {
  // Relaxed: the engine's queue orders this before the worker's read.
  thread_recording.open_regions.store(thread_recording.stack.top().place.regions,
                                      std::memory_order_relaxed);
}

[[gnu::noinline]] bool has_fake_mode() {
  return c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE)
      .has_value();
}

[[gnu::noinline]] void refill(ModuleEntryCache& cache, Recording& recording, ScopeId parent,
                              Site site, Phase phase) {
  if (cache.contexts < cache.kManyContexts && !recording.scopes.has_child(parent, site))
    ++cache.contexts;
  cache.parent = parent;
  cache.phase = phase;
  cache.scope = recording.scopes.child(parent, site, cache.has_one_place);
  cache.has_child_weights = recording.weights.has_any_below(site.number);
  cache.account = &recording.table.row({cache.scope, phase});
}

Token push_region(SiteNumber site, Token token, bool is_call) {
  ThreadState& state = ThreadState::current();
  if (!state.thread_recording || state.muted) return 0;
  Frame frame = continuing_frame(state);
  frame.place.scope = frame.place.regions =
      state.recording()->scopes.child(frame.place.scope, {Site::Kind::region, site});
  frame.token = token;
  // A hook may leave its region open for later nodes.
  if (const Frame& top = state.thread_recording->stack.top(); top.follows_nodes) {
    frame.follows_nodes = true;
    frame.node = top.node;
  }
  token = enter(state, frame);
  if (is_call && state.armed()) state.thread_recording->stack.top().account->calls.add(1);
  publish_regions(*state.thread_recording);
  return token;
}

}  // namespace

Frame continuing_frame(ThreadState& state) {
  const int task = task_of(state);
  follow_backward(state, task);
  const Frame& top = state.thread_recording->stack.top();
  Frame frame;
  frame.place = top.place;
  frame.task = task;
  frame.forward_under_grad = top.forward_under_grad;
  frame.has_child_weights = top.has_child_weights;
  frame.spans_device = !state.recording()->counts_ops;
  return frame;
}

Token enter(ThreadState& state, Frame& frame) {
  if (!frame.account) {
    const Key key{frame.place.scope, frame.place.phase};
    frame.account = &state.recording()->table.row(key, state.thread_recording->account_cursor);
  }
  return push(state, frame);
}

[[gnu::flatten, gnu::noinline]] void leave(Token token) {
  if (token != 0) leave_on(ThreadState::current(), token);
}

void leave_on(ThreadState& state, Token token) {
  if (ThreadRecording* thread_recording = state.thread_recording) [[likely]] {
    thread_recording->stack.pop(token, next_node_number(), clock::now());
    publish_regions(*thread_recording);
  }
}

bool runs_the_program(const ThreadState& state) {
  // torch.export and make_fx call modules on fake tensors.
  return !state.muted && !(state.has_dispatch_mode() && has_fake_mode());
}

Token enter_module(ThreadState& state, SiteNumber site, ModuleEntryCache& cache) {
  Frame frame = continuing_frame(state);
  const bool again = frame.task != kNoTask || frame.place.phase == Phase::recompute;
  const Phase phase = again ? Phase::recompute : Phase::forward;
  if (!cache.account || cache.parent != frame.place.scope || cache.phase != phase) [[unlikely]] {
    refill(cache, *state.recording(), frame.place.scope, {Site::Kind::module, site}, phase);
  }
  frame.place.scope = cache.scope;
  frame.place.phase = phase;
  frame.account = cache.account;
  frame.has_child_weights = cache.has_child_weights;
  frame.forward_under_grad = false;
  if (CapturedGraph* graph = state.thread_recording->stack.open_capture()) [[unlikely]] {
    graph->table.row({cache.scope, phase}).calls.add(1);
  } else {
    frame.account->calls.add(1);
  }
  return push(state, frame);
}

Token enter_region(SiteNumber site) { return enter_region_as(site, 0); }

Token resume_region(SiteNumber site) { return push_region(site, 0, false); }

Token enter_region_as(SiteNumber site, Token token) { return push_region(site, token, true); }

void leave_range(Token token) {
  ThreadState& state = ThreadState::current();
  const Frame* range = state.thread_recording ? state.thread_recording->stack.find(token) : nullptr;
  if (!range) return;
  if (range == &state.thread_recording->stack.top() ||
      range->place.regions == range[-1].place.regions) {
    return leave(token);
  }
  Recording& recording = *state.recording();
  const SiteNumber region = recording.scopes.site_of(range->place.regions).number;
  state.thread_recording->stack.remove(token, next_node_number(), clock::now(), [&](Frame& frame) {
    Place& place = frame.place;
    place.scope = recording.scopes.without(place.scope, region);
    place.regions = recording.scopes.without(place.regions, region);
    if (frame.account) frame.account = &recording.table.row({place.scope, place.phase});
  });
  publish_regions(*state.thread_recording);
}

void set_excluded(SiteNumber region, bool on) {
  ThreadState& state = ThreadState::current();
  if (!state.thread_recording) return;
  Table& table = state.recording()->table;
  ScopeTree& scopes = state.recording()->scopes;
  const ScopeId excluded = scopes.child(kOutside, {Site::Kind::region, region});
  if (on && state.armed()) table.row({excluded}).calls.add(1);
  state.thread_recording->stack.relocate(next_node_number(), clock::now(), [&](Frame& frame) {
    Place& place = frame.place;
    place.scope = on ? scopes.during(place.scope, excluded) : scopes.without(place.scope, region);
    if (!on) place.regions = scopes.without(place.regions, region);
    if (frame.account) frame.account = &table.row({place.scope, place.phase});
  });
  publish_regions(*state.thread_recording);
}

std::optional<ScopeId> current_scope() {
  ThreadState& state = ThreadState::current();
  if (!state.observes()) return std::nullopt;
  return continuing_frame(state).place.scope;
}

Token enter_recompute(ScopeId scope) {
  ThreadState& state = ThreadState::current();
  if (!state.observes()) return 0;
  Frame frame = continuing_frame(state);
  frame.place.scope = state.recording()->scopes.during(scope, frame.place.regions);
  frame.place.phase = Phase::recompute;
  frame.forward_under_grad = false;
  return enter(state, frame);
}

Token enter_opaque(OpId op, const std::optional<cost::Cost>& declared) {
  ThreadState& state = ThreadState::current();
  if (!state.observes_ops()) return 0;
  Recording& recording = *state.recording();
  Table* table =
      state.thread_recording->capture.is_capturing() ? capturing_table(state) : &recording.table;
  if (!table) return 0;
  Frame frame = continuing_frame(state);
  frame.spans_device = true;
  if (recording.counts_ops) {
    const Accuracy accuracy = declared ? Accuracy::exact : Accuracy::uncounted;
    const std::uint8_t device = declared ? recording.device_status.device_type() : 0;
    Row& row = table->row({frame.place.scope, frame.place.phase, op, accuracy, kNoDtype, device});
    row.calls.add(1);
    if (declared) {
      row.macs.add(declared->macs);
      row.other_flops.add(declared->other_flops);
      row.bytes.add(declared->bytes);
    }
    frame.opaque_op = &row;
  }
  return enter(state, frame);
}

Token mute() {
  ThreadState& state = ThreadState::current();
  ++state.muted;
  if (!state.thread_recording) return 0;
  Frame frame = continuing_frame(state);
  frame.spans_device = false;
  return push(state, frame);
}

void unmute(Token token) {
  leave(token);
  ThreadState& state = ThreadState::current();
  if (state.muted) --state.muted;
}

}  // namespace flopsx

#include "torch/taps/op_call.h"

#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "torch/backward/passes.h"
#include "torch/device/graphs.h"
#include "torch/scopes/child_weights.h"
#include "torch/scopes/forks.h"
#include "torch/scopes/scopes.h"
#include "torch/scopes/updates.h"
#include "torch/taps/attention_entry.h"
#include "torch/taps/cost_rows.h"
#include "torch/taps/operands/describe.h"
#include "torch/taps/operands/lengths.h"
#include "torch/thread/facts.h"

namespace flopsx {
namespace {

using cost::Operand;

WeightUse weight_use(const Tap& tap) {
  if (!tap.rule || tap.rule->shaped == 0) return {.only_copies = true, .left = std::nullopt};
  // A library's weight may be packed or transposed, so its shape does not tell its owner.
  const bool is_matmul = tap.rule->family == cost::Family::product && !tap.rule->of_library;
  return {.left = is_matmul ? std::optional<std::size_t>(tap.binding[0]) : std::nullopt};
}

// Whether a call only handles empty tensors, as in an expert that no token is routed to.
[[gnu::noinline]] bool launches_nothing(Operands arguments, Operands results) {
  const auto is_empty = [](const Operand& each) { return each.is_tensor() && each.numel == 0; };
  return !results.empty() && std::ranges::all_of(results, is_empty) &&
         std::ranges::any_of(arguments, is_empty);
}

}  // namespace

[[gnu::hot, gnu::flatten]] OpCall::OpCall(const TypedTap& typed, c10::DispatchKeySet keys)
    : OpCall(typed.tap) {
  if (!is_wanted()) return;
  const int task = task_of(state_);
  if (!is_on_cpu(keys) || !state_.recording()->counts_ops) [[unlikely]] {
    if (!is_on_cpu(keys) || task != kNoTask) stage = Stage::to_begin;
    return;
  }
  follow_backward(state_, task);
  const Frame& top = state_.thread_recording->stack.top();
  if ((top.has_child_weights & typed.may_use_weights) || top.task != task || top.is_split ||
      may_update(*state_.thread_recording, top) ||
      (top.forward_under_grad && state_.has_grad_mode())) [[unlikely]] {
    stage = Stage::to_begin;
    return;
  }
  key_.op = typed.op;
  take_place(top);
  claim();
  stage = Stage::counting;
  start_ = clock::now();
}

inline void OpCall::take_place(const Frame& frame) {
  epoch_ = state_.epoch();
  key_.scope = frame.place.scope;
  key_.phase = frame.place.phase;
  state_.thread_recording->running_op.store(key_.pack(), std::memory_order_relaxed);
}

bool OpCall::begin(c10::DispatchKeySet keys, const Survey& survey) {
  Recording& recording = *state_.recording();
  if (keys.has_backend(c10::BackendComponent::MetaBit)) [[unlikely]] {
    key_.device = static_cast<std::uint8_t>(c10::kMeta);
    if (is_in_fake_kernel()) {
      recording.fake_ops.add(1);
      claim();
      return false;
    }
  }
  ScopeStack& stack = state_.thread_recording->stack;
  const int task = task_of(state_);
  // A pass that began on the CPU may lead to a device that no op has named yet.
  if (CaptureState& capture = state_.thread_recording->capture;
      task != kNoTask && survey.device && !capture.knows_device()) [[unlikely]] {
    capture.target({static_cast<std::uint8_t>(survey.device->type()), survey.device->index()});
  }
  follow_backward(state_, task);
  const bool is_in_frame = stack.top().task == task && !stack.top().is_split;
  if (!recording.counts_ops && task != kNoTask && !is_in_frame) {
    Frame frame = continuing_frame(state_);
    frame_ = enter(state_, frame);
  }
  if (key_.device == 0 && survey.device && !begin_on_device(*survey.device)) {
    claim();
    return false;
  }
  if (!recording.counts_ops) return false;

  const bool uncounted = !tap_.rule && !tap_.has_user_formula.load(std::memory_order_relaxed);
  const Frame& top = stack.top();
  key_.op = tap_.op;
  take_place(top);
  const SiteNumber owner =
      top.has_child_weights && tap_.may_use_weights
          ? child_with_weight(recording, top, survey.first_tensors(), weight_use(tap_))
          : kNoSite;
  updates_ = task == kNoTask && may_update(*state_.thread_recording, top) &&
             is_update(state_, tap_, survey);
  if (uncounted || updates_ || owner != kNoSite || !is_in_frame ||
      (top.forward_under_grad && state_.has_grad_mode())) [[unlikely]] {
    if (!begin_frame(uncounted, owner, survey)) return false;
  }
  if (uncounted) return true;

  claim();
  if (stream_) {
    const Tick now = clock::now();
    stack.end_code(now);
    ticket_ = state_.thread_recording->timer().begin_op(*stream_, now);
  }
  start_ = clock::now();
  return true;
}

// False if the op is being captured into a graph whose replays cannot be counted.
[[gnu::noinline]] bool OpCall::begin_on_device(c10::Device device) {
  key_.device = static_cast<std::uint8_t>(device.type());
  const auto target = state_.thread_recording->capture.target({key_.device, device.index()});
  if (target.captured_stream) {
    captured_ = capturing_table(state_);
    if (captured_) state_.thread_recording->stack.note_captured_op();
    return captured_;
  }
  stream_ = target.stream;
  if (stream_ && !state_.recording()->counts_ops) {
    const Tick now = clock::now();
    state_.thread_recording->stack.end_code(now);
    state_.thread_recording->timer().open_span(*stream_, now, true);
  }
  return true;
}

// Gives an op a frame of its own, for when the top frame does not describe it.
[[gnu::noinline]] bool OpCall::begin_frame(bool uncounted, SiteNumber owner, const Survey& survey) {
  ThreadRecording& thread_recording = *state_.thread_recording;
  // Intra-op worker threads call ops too, but the outer op's formula already counts that work.
  if (thread_recording.stack.empty()) {
    if (at::in_parallel_region()) return false;
    if (state_.recording()->may_have_forks.load(std::memory_order_relaxed)) inherit_scope(state_);
  }

  Frame frame = continuing_frame(state_);
  if (frame.forward_under_grad && c10::GradMode::is_enabled()) {
    if (frame.place.phase == Phase::backward) {
      frame.place.phase = Phase::recompute;
    } else if (thread_recording.log.is_behind(next_node_number())) {
      // The op made an autograd node, which an optimizer's updates do not.
      frame.place.phase = Phase::forward;
    }
  }
  if (updates_) frame.place.phase = Phase::optimizer;
  if (owner != kNoSite) {
    frame.place.scope =
        state_.recording()->scopes.child(frame.place.scope, {Site::Kind::module, owner});
    // Autograd has already made the op's node, and its backward belongs to the child too.
    const std::uint64_t next = next_node_number();
    if (makes_node(survey.first_tensors()) && thread_recording.log.is_behind(next)) {
      thread_recording.log.enter(frame.place.scope, next - 1);
    }
  }
  take_place(frame);
  if (uncounted) {
    key_.accuracy = Accuracy::uncounted;
    key_.dtype = kNoDtype;
    frame.opaque_op = uncounted_ = &(captured_ ? *captured_ : state_.recording()->table).row(key_);
    frame.spans_device = stream_.has_value();
  }
  frame_ = enter(state_, frame);
  if (uncounted && stream_) thread_recording.timer().open_span(*stream_, clock::now(), true);
  return true;
}

void OpCall::list() {
  if (!stop()) return;
  uncounted_->calls.add(1);
  if (const auto& lines = state_.recording()->lines) lines->name_row(*uncounted_, 0);
}

void OpCall::use(const LengthTensors& lengths) {
  lengths_ = &lengths;
  lengths_on_host_ = lengths.on_host();
}

[[gnu::noinline]] void OpCall::note_mask_and_lengths(const cost::Call& call, cost::Cost& cost) {
  if (cost.mask != cost::Mask::none) note_mask(*state_.recording(), cost.mask);
  if (cost.lacks_lengths && lengths_) {
    lengths_->count_later(state_.shared_recording(), key_, *tap_.rule, call,
                          bytes_moved(tap_, call.arguments, call.results), cost);
  }
}

[[gnu::noinline]] void OpCall::count_captured(const cost::Call& call, unsigned shaped,
                                              const cost::Cost& cost) {
  CapturedGraph* graph = state_.thread_recording->stack.open_capture();
  if (!graph) return;
  Table::Cursor cursor;
  Table& table = graph->table;
  Row& row = shaped ? shaped_row(table, cursor, key_, call, shaped) : table.row(key_);
  row.calls.add(1);
  add_cost(row, cost);
  graph->end_op(row);
  if (cost.recomputed_macs) add_recomputed(table, cursor, key_, call, shaped, cost);
}

[[gnu::hot, gnu::flatten]] bool OpCall::repeat() {
  if (!is_same_epoch()) [[unlikely]] {
    return true;
  }
  if (captured_ || (Tap::has_any_replaced_rule.load(std::memory_order_relaxed) &&
                    tap_.has_user_formula.load(std::memory_order_relaxed))) [[unlikely]] {
    return false;
  }
  ThreadRecording& thread_recording = *state_.thread_recording;
  // The overloads of an op share an op id, so the tap's address tells them apart.
  signature_ = signature.value(reinterpret_cast<std::uintptr_t>(&tap_));
  Repeats::Repeat* known = state_.recording()->repeats.find(
      key_, signature_, thread_recording.index, thread_recording.repeat_cursor);
  if (!known) [[unlikely]] {
    return false;
  }
  known->add(clock::between(start_, end_));
  thread_recording.stack.note_op(start_, end_);
  if (thread_recording.stack.is_traced() || known->mask || ticket_) [[unlikely]] {
    finish_repeat(*known);
  }
  return true;
}

[[gnu::noinline]] void OpCall::finish_repeat(const Repeats::Repeat& known) {
  state_.thread_recording->stack.trace_op(*known.part.row, start_, end_);
  if (known.mask) note_mask(*state_.recording(), cost::Mask{known.mask});
  if (ticket_)
    state_.thread_recording->timer().end_op(ticket_, *known.part.row, known.part.bytes, end_);
}

// `key` is as it was before the dtype and the accuracy were known.
[[gnu::noinline]] void OpCall::remember(Key key, Row& row, Row* recomputed,
                                        const cost::Cost& cost) {
  const cost::Cost again = recomputed_part(cost);
  if ((cost.bytes | cost.other_flops | cost.macs | again.other_flops | again.macs) >> 64) return;
  const auto part = [](Row* row, const cost::Cost& each) {
    using Word = std::uint64_t;
    return Repeats::Part{row, Word(each.bytes), Word(each.other_flops), Word(each.macs),
                         Word(each.masked_macs)};
  };
  state_.recording()->repeats.remember(key, signature_, state_.thread_recording->index,
                                       part(&row, cost), part(recomputed, again),
                                       static_cast<std::uint8_t>(cost.mask));
}

[[gnu::flatten]] void OpCall::count(Operands arguments, Operands results) {
  // A user's formula may attach this thread to another recording, and this one must outlive the
  // call.
  const bool by_user = tap_.has_user_formula.load(std::memory_order_relaxed);
  const std::shared_ptr<Recording> held = by_user ? state_.shared_recording() : nullptr;
  const Key given = key_;
  const cost::Rule* rule = by_user ? nullptr : tap_.rule;
  const cost::Call call{arguments,     results,         tap_.binding, rule ? rule->factor : 0,
                        tap_.in_place, lengths_on_host_};
  const unsigned shaped = rule ? rule->shaped : 0;
  const Operand* typical = typical_tensor(call, rule);

  cost::Cost cost;
  cost.bytes = bytes_moved(tap_, arguments, results);
  const bool counted = rule ? apply_rule(*rule, call, cost)
                            : by_user && user_formula(tap_, arguments, results, cost);
  // A user's formula lets other threads run, and they may have stopped the profile.
  if (by_user && state_.epoch() != epoch_) return;
  if (rule && may_be_complex(typical, arguments)) [[unlikely]] {
    typical = allow_for_complex(tap_, arguments, typical, cost);
  }
  key_.dtype = dtype_of(typical, call, cost);
  if (shaped && counted && (cost.mask != cost::Mask::none || cost.lacks_lengths)) [[unlikely]] {
    note_mask_and_lengths(call, cost);
  }
  if (!counted || (typical && typical->layout == Operand::Layout::unknown)) [[unlikely]] {
    cost = {};
    key_.accuracy = Accuracy::uncounted;
  } else if (cost.upper_bound) {
    key_.accuracy = Accuracy::upper_bound;
  }

  if (captured_) [[unlikely]] {
    return count_captured(call, shaped, cost);
  }

  Table& table = state_.recording()->table;
  Table::Cursor& cursor = state_.thread_recording->op_cursor;
  Row& row = shaped ? shaped_row(table, cursor, key_, call, shaped) : table.row(key_, cursor);
  row.calls.add(1);
  row.host_ticks.add(clock::between(start_, end_));
  add_cost(row, cost);
  if (const auto& lines = state_.recording()->lines) {
    lines->name_row(row, static_cast<std::uint64_t>(cost.bytes + cost.macs));
  }
  state_.thread_recording->stack.note_op(start_, end_);
  state_.thread_recording->stack.trace_op(row, start_, end_);
  const bool is_empty = ticket_ && launches_nothing(arguments, results);
  if (ticket_) {
    ThreadTimer& timer = state_.thread_recording->timer();
    is_empty ? timer.skip_op(ticket_, row, end_)
             : timer.end_op(ticket_, row, static_cast<std::uint64_t>(cost.bytes), end_);
  }
  Row* recomputed =
      cost.recomputed_macs ? &add_recomputed(table, cursor, key_, call, shaped, cost) : nullptr;

  // A call whose shape has no row yet is not cached, so that it can still earn one by being
  // frequent.
  const bool is_final =
      !shaped || (!row.shapes.empty() && !(recomputed && recomputed->shapes.empty()));
  if (signature_ && counted && is_final && !is_empty) remember(given, row, recomputed, cost);
}

}  // namespace flopsx

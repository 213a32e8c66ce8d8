#include "torch/collectives/collectives.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/backward/nodes.h"
#include "torch/device/guard_events.h"
#include "torch/scopes/updates.h"
#include "torch/taps/operands/describe.h"
#include "torch/taps/tap.h"
#include "torch/taps/tap_registry.h"
#include "torch/thread/facts.h"

namespace c10d {
// Weak, so that the extension also loads into a torch that was built without torch.distributed.
[[gnu::weak]] TORCH_API c10::intrusive_ptr<ProcessGroup> resolve_process_group(const std::string&);
}  // namespace c10d

namespace flopsx {
namespace {

// Maps the start of an op's name, without its namespace and underscores, to the kind of collective.
// The first match counts.
constexpr std::pair<std::string_view, const char*> kKinds[] = {
    {"allreduce", "all_reduce"},
    {"allgather", "all_gather"},
    {"reducescatter", "reduce_scatter"},
    {"alltoall", "all_to_all"},
    {"sharddimalltoall", "all_to_all"},
    {"broadcast", "broadcast"},
    {"reduce", "reduce"},
    {"gather", "gather"},
    {"scatter", "scatter"},
    {"send", "send"},
    {"isend", "send"},
    {"recv", "recv"},
    {"irecv", "recv"},
    {"barrier", "barrier"},
    {"monitoredbarrier", "barrier"},
    {"waittensor", "wait"},
};

// torch names a group by a counter, or by a hash of 40 characters.
constexpr std::size_t kLongestGroupName = 64;

// The op id for a wait whose collective was not seen to start.
OpId unmatched_wait = kNoOp;

struct Launch {
  std::uint32_t epoch = 0;  // `row` is only valid in this epoch
  Row* row = nullptr;
  Place place;
  SiteNumber module = kNoSite;
};

// The latest collectives, found by the address of their Work or of the storage that they fill.
class Launches {
 public:
  void add(const void* address, const Launch& launch) {
    const std::lock_guard lock(mutex_);
    ring_[count_++ % ring_.size()] = {address, launch};
  }

  // A Work may be freed once it has been waited for, and the next one may get its address.
  std::optional<Launch> find(const void* address, std::uint32_t epoch, bool forget) {
    const std::lock_guard lock(mutex_);
    Entry* entry = newest(epoch, [&](Entry& each) { return address && each.address == address; });
    if (!entry || entry->is_forgotten) return std::nullopt;
    entry->is_forgotten = forget;
    return entry->launch;
  }

  template <class Matches>
  std::optional<Launch> find(std::uint32_t epoch, Matches matches) {
    const std::lock_guard lock(mutex_);
    const Entry* entry = newest(epoch, [&](Entry& each) { return matches(each.launch); });
    return entry ? std::optional(entry->launch) : std::nullopt;
  }

 private:
  struct Entry {
    const void* address = nullptr;
    Launch launch;
    bool is_forgotten = false;  // a forgotten entry also hides older entries with its address
  };

  template <class Matches>
  Entry* newest(std::uint32_t epoch, Matches matches) {
    for (std::size_t age = 1; age <= std::min(count_, ring_.size()); ++age) {
      Entry& entry = ring_[(count_ - age) % ring_.size()];
      if (entry.launch.epoch != epoch) break;
      if (matches(entry)) return &entry;
    }
    return nullptr;
  }

  std::mutex mutex_;
  std::array<Entry, 4096> ring_{};
  std::size_t count_ = 0;
};

// Never destroyed: other threads may still communicate while the process exits.
Launches& launches = *new Launches;
constinit thread_local Launch last_launch;

class OpenFrame {
 public:
  explicit OpenFrame(Token token) : token_(token) {}
  OpenFrame(const OpenFrame&) = delete;
  OpenFrame& operator=(const OpenFrame&) = delete;
  ~OpenFrame() { close(); }

  void close() { leave(std::exchange(token_, 0)); }

 private:
  Token token_;
};

bool observes_collectives(ThreadState& state) {
  return state.observes_ops() && !is_in_fake_kernel() &&
         !state.thread_recording->capture.is_capturing();
}

// Enters a frame whose time, less that of any ops within it, goes to the collective's row.
Token enter_launch(ThreadState& state, const Launch& launch) {
  Frame frame = continuing_frame(state);
  frame.place.scope = launch.place.scope;
  frame.place.phase = launch.place.phase;
  frame.spans_device = frame.communicates = true;
  frame.opaque_op = launch.row;
  return enter(state, frame);
}

Launch launch_here(ThreadState& state, OpId kind, std::int64_t group_size,
                   std::string_view group_name) {
  Place place = continuing_frame(state).place;
  if (place.phase == Phase::forward && is_amid_update(state)) place.phase = Phase::optimizer;
  const Key key{place.scope, place.phase, kind, Accuracy::collective, kNoDtype};
  std::array<std::int64_t, kLongestGroupName + 3> shapes{group_size, kEndOfOperand};
  std::size_t length = 2;
  for (const unsigned char byte : group_name.substr(0, kLongestGroupName)) shapes[length++] = byte;
  shapes[length++] = kEndOfOperand;
  Row& row =
      state.recording()->table.row(key, {shapes.data(), length}, state.thread_recording->op_cursor);
  return {state.epoch(), &row, place, state.recording()->scopes.innermost_module(place.scope)};
}

Token enter_wait_for(std::optional<Launch> launch) {
  ThreadState& state = ThreadState::current();
  if (!launch) {
    launch = launch_here(state, unmatched_wait, 0, {});
    launch->row->calls.add(1);
  }
  return enter_launch(state, *launch);
}

// DDP starts its reductions as gradients accumulate, and waits for them in C++, in a callback at
// the end of backward. DDP queues that callback after its last launch. So a callback queued now
// runs before DDP's wait, and a second one, queued by the first, runs after the wait.
void time_wait_at_end_of_backward(const void* work) {
  if (!leaf_of(current_node()) || current_backward_task() == kNoTask) return;
  torch::autograd::Engine::get_default_engine().queue_callback([work] {
    ThreadState& state = ThreadState::current();
    if (!observes_collectives(state)) return;
    const auto launch = launches.find(work, state.epoch(), /*forget=*/true);
    if (!launch) return;
    // If a callback in between throws, the frame closes when this callback is destroyed.
    torch::autograd::Engine::get_default_engine().queue_callback(
        [frame = std::make_shared<OpenFrame>(enter_launch(state, *launch))] { frame->close(); });
  });
}

template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

std::uint64_t largest_buffer(c10::ArrayRef<c10::IValue> values, Arena& arena) try {
  std::uint64_t largest = 0;
  for (const c10::IValue& value : values) {
    std::uint64_t bytes = 0;
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      cost::Operand operand;
      describe(operand, tensor, arena);
      bytes += operand.bytes;
    });
    largest = std::max(largest, bytes);
  }
  return largest;
} catch (const std::exception&) {
  return 0;
}

const void* storage_of(const at::Tensor& tensor) {
  return tensor.has_storage()
             ? tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl()
             : nullptr;
}

// The object of a custom class, such as a process group or a Work, or else null.
torch::CustomClassHolder* object_in(const c10::IValue& value) {
  if (value.isCapsule()) return value.toCapsule().get();
  if (!value.isCustomClass() || value.toObjectRef().slots().empty()) return nullptr;
  return object_in(value.toObjectRef().getSlot(0));
}

// What is known of a call's process group. The caller keeps the group alive during the call.
struct Group {
  c10d::ProcessGroup* object = nullptr;
  std::int64_t size = 0;
  std::string_view name;
};

Group group_in(const c10::IValue& value) {
  Group group;
  try {
    if (value.isString()) {
      group.object = c10d::resolve_process_group(value.toStringRef()).get();
    } else if (!value.isObject() || value.toObjectRef().type()->name()->name() == "ProcessGroup") {
      group.object = static_cast<c10d::ProcessGroup*>(object_in(value));
    }
    if (group.object) group.size = group.object->getSize();
    if (group.object && group.object->hasBackends()) group.name = group.object->getGroupName();
  } catch (const std::exception&) {
    // The op itself raises the error for an unknown group.
  }
  return group;
}

// The back end's own count of the group's collectives, which all ranks agree on, or 0 if it has
// none.
std::uint64_t sequence_number_of(c10d::ProcessGroup* group) try {
  using Type = c10d::ProcessGroup::BackendType;
  const Type type = group ? group->getBackendType() : Type::UNDEFINED;
  const bool counts =
      type == Type::GLOO || type == Type::NCCL || type == Type::XCCL || type == Type::UCC;
  return counts ? group->getSequenceNumberForGroup() : 0;
} catch (const std::exception&) {
  return 0;
}

class CollectiveTap final : public c10::OperatorKernel {
 public:
  CollectiveTap(std::string_view kind, bool functional)
      : kind_(op_id(std::string(kind))),
        functional_(functional),
        has_data_(kind != "barrier"),
        is_numbered_(kind != "send" && kind != "recv") {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto run = [&] { op.redispatchBoxed(keys_below_tap(keys), stack); };
    ThreadState& state = ThreadState::current();
    const bool is_logged = state.thread_recording && state.recording()->collectives.is_on &&
                           !functional_ && !state.in_collective && kind_ != unmatched_wait;
    if (is_logged) log(state, op.schema(), keys, *stack);
    // A back end may build one collective out of others.
    state.in_collective |= is_logged;
    const auto done = c10::make_scope_exit([&] { state.in_collective &= !is_logged; });
    if (!observes_collectives(state)) return run();

    const c10::FunctionSchema& schema = op.schema();
    const auto arguments = torch::jit::last(*stack, schema.arguments().size());
    if (arguments.empty()) return run();
    const bool on_meta = keys.has_backend(c10::BackendComponent::MetaBit);
    if (kind_ == unmatched_wait) {
      const void* awaited = nullptr;
      for_each_tensor(arguments[0], [&](const at::Tensor& last) { awaited = storage_of(last); });
      const OpenFrame frame(on_meta ? 0
                                    : enter_wait_for(launches.find(awaited, state.epoch(), false)));
      return run();
    }
    // A functional collective calls the c10d op, which is counted instead, except on the meta
    // device.
    const auto group_at =
        schema.argumentIndexWithName(functional_ ? "group_name" : "process_group");
    if (!group_at || (functional_ && !on_meta)) return run();

    state.arena.reset();
    std::uint64_t bytes = has_data_ ? largest_buffer(arguments, state.arena) : 0;
    const Group group = group_in(arguments[*group_at]);
    const Launch launch = last_launch = launch_here(state, kind_, group.size, group.name);
    for_each_tensor(arguments[0], [&](const at::Tensor& filled) {
      if (const void* storage = storage_of(filled)) launches.add(storage, launch);
    });
    {
      const OpenFrame frame(enter_launch(state, launch));
      state.in_claimed_op = true;  // a back end may build one collective out of others
      const auto release = c10::make_scope_exit([&] { state.in_claimed_op = false; });
      run();
    }
    if (!state.is_current() || state.epoch() != launch.epoch) return;

    const auto results = torch::jit::last(*stack, schema.returns().size());
    if (functional_) bytes = std::max(bytes, largest_buffer(results, state.arena));
    launch.row->calls.add(1);
    launch.row->bytes.add(bytes);
    if (const auto& lines = state.recording()->lines) lines->name_row(*launch.row, bytes);
    if (is_numbered_)
      launch.row->sequence.store(sequence_number_of(group.object), std::memory_order_relaxed);
    if (const void* work = results.empty() ? nullptr : object_in(results.back())) {
      launches.add(work, launch);
      time_wait_at_end_of_backward(work);
    }
  }

 private:
  void log(ThreadState& state, const c10::FunctionSchema& schema, c10::DispatchKeySet keys,
           const c10::Stack& stack) const {
    const auto group_at = schema.argumentIndexWithName("process_group");
    if (!group_at || keys.has_backend(c10::BackendComponent::MetaBit)) return;
    const auto arguments = torch::jit::last(stack, schema.arguments().size());
    const Group group = group_in(arguments[*group_at]);
    CollectiveLog::Call call{.group = std::string(group.name), .kind = kind_};
    if (is_numbered_) {
      call.number = sequence_number_of(group.object) + 1;
    } else if (const c10::IValue& peer =
                   arguments[std::min<std::size_t>(*group_at + 1, arguments.size() - 1)];
               peer.isInt() && schema.arguments()[*group_at + 1].name() != "tag") {
      call.peer = static_cast<int>(peer.toInt());
    } else {
      return;  // a receive from any rank
    }
    if (!state.in_claimed_op) state.arena.reset();
    call.bytes = has_data_ ? largest_buffer(arguments, state.arena) : 0;
    std::optional<DeviceId> where;
    for_each_tensor(arguments[0], [&](const at::Tensor& tensor) {
      if (tensor.is_cpu() || tensor.unsafeGetTensorImpl()->is_python_dispatch()) return;
      where = {static_cast<std::uint8_t>(tensor.device().type()), tensor.device().index()};
    });
    Recording& recording = *state.recording();
    recording.collectives.add(std::move(call), where, guard_events(), recording.device_status);
  }

  const OpId kind_;
  const bool functional_;
  const bool has_data_;
  const bool is_numbered_;  // back ends do not count point-to-point calls with the collectives
};

}  // namespace

std::optional<c10::KernelFunction> collective_tap(const c10::OperatorName& name) {
  const std::string_view space = name.getNamespace().value_or("");
  const bool functional = space == "_c10d_functional" || space == "_dtensor";
  if (!functional && space != "c10d") return std::nullopt;
  unmatched_wait = op_id("wait");
  std::string stem = name.name.substr(space.size() + 2);
  std::erase(stem, '_');
  for (const auto& [start, kind] : kKinds) {
    if (!stem.starts_with(start)) continue;
    return c10::KernelFunction::makeFromBoxedFunctor(
        std::make_unique<CollectiveTap>(kind, functional));
  }
  return std::nullopt;
}

Token enter_on_behalf(ScopeId scope) {
  ThreadState& state = ThreadState::current();
  if (!state.observes()) return 0;
  Frame frame = continuing_frame(state);
  if (frame.place.scope == scope) return 0;
  frame.place.scope = state.recording()->scopes.during(scope, frame.place.regions);
  return enter(state, frame);
}

Token enter_wait(const void* work) {
  ThreadState& state = ThreadState::current();
  if (!observes_collectives(state)) return 0;
  return enter_wait_for(launches.find(work, state.epoch(), /*forget=*/true));
}

Token enter_wait_in_scope() {
  ThreadState& state = ThreadState::current();
  if (!observes_collectives(state) || state.thread_recording->stack.top().communicates) return 0;
  const SiteNumber module =
      state.recording()->scopes.innermost_module(continuing_frame(state).place.scope);
  return enter_wait_for(
      launches.find(state.epoch(), [&](const Launch& each) { return each.module == module; }));
}

Token enter_broadcasts(std::int64_t group_size, const std::string& group_name) {
  static const OpId broadcast = op_id("broadcast");
  ThreadState& state = ThreadState::current();
  if (!observes_collectives(state)) return 0;
  return enter_launch(state, launch_here(state, broadcast, group_size, group_name));
}

Token enter_coalesced() {
  ThreadState& state = ThreadState::current();
  if (!observes_collectives(state) || last_launch.epoch != state.epoch()) return 0;
  return enter_launch(state, last_launch);
}

void note_coalesced(const void* work) {
  ThreadState& state = ThreadState::current();
  if (state.armed() && last_launch.epoch == state.epoch()) launches.add(work, last_launch);
}

}  // namespace flopsx

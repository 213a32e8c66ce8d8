#include "torch/memory/following.h"

#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <pthread.h>
#include <torch/csrc/autograd/function.h>

#include "torch/backward/passes.h"
#include "torch/memory/accelerators.h"
#include "torch/memory/allocators.h"
#include "torch/scopes/scopes.h"
#include "torch/thread/facts.h"

namespace flopsx::memory {
namespace {

// Identifies the running op on the meta device, so that its temporaries do not count: meta
// functions that are written in Python make temporaries that the real ops do not.
std::uint64_t op_stamp(c10::Device device) {
  if (!device.is_meta()) return 0;
  const ThreadState* state = ThreadState::if_observing();
  return state && state->in_claimed_op ? state->thread_recording->stack.op_stamp() : 0;
}

constinit thread_local SiteNumber skipped_site = kNoSite;

std::optional<Origin> skipped_origin(int task) {
  if (skipped_site == kNoSite && at::in_parallel_region()) return std::nullopt;
  const bool has_gradients = c10::GradMode::is_enabled(), is_in_module = skipped_site != kNoSite;
  Origin origin{.scope = skipped_site, .use = kActivations, .is_skipped = true};
  if (task == kNoTask) {
    origin.is_between_calls = !is_in_module && !has_gradients;
  } else if (is_in_module && has_gradients) {
    origin.phase = Phase::recompute;
  } else {
    origin.phase = Phase::backward;
    origin.use = kTemporaries;
  }
  return origin;
}

int task_here() {
  const ThreadState* state = ThreadState::if_observing();
  return state ? task_of(*state) : current_backward_task();
}

Address address_of(const void* block) { return reinterpret_cast<Address>(block); }

}  // namespace

std::optional<Origin> origin_here(c10::Device device, int task) {
  if (!is_armed()) return skipped_origin(task);
  ThreadState* state = ThreadState::if_observing();
  if ((!state || state->thread_recording->stack.empty()) && at::in_parallel_region())
    return std::nullopt;
  if (!state) return Origin{kOutside, Phase::forward, kActivations};
  const Place place = state->in_claimed_op && !state->thread_recording->stack.empty()
                          ? state->thread_recording->stack.top().place
                          : place_in_backward(*state, task);
  const bool is_forward = place.phase == Phase::forward || place.phase == Phase::recompute;
  const Use use = is_forward && !state->muted ? kActivations : kTemporaries;
  const bool is_between_calls = place.scope == place.regions && place.phase == Phase::forward &&
                                !state->has_grad_mode() &&
                                state->recording()->scopes.innermost_module(place.scope) == kNoSite;
  return Origin{place.scope, place.phase, use, is_between_calls, op_stamp(device)};
}

SkippedCall::SkippedCall(const void* module) : caller_(skipped_site) {
  if (is_armed() || !Follower::is_following()) return;
  Follower::tell(
      [&](Ledger& ledger) { skipped_site = ledger.site_of(address_of(module), caller_); });
}

SkippedCall::~SkippedCall() { skipped_site = caller_; }

Follower::Follower() {
  const auto in_child = [] {
    lock_.unlock();
    last_ = nullptr;
  };
  [[maybe_unused]] static const int once =
      pthread_atfork([] { lock_.lock(); }, [] { lock_.unlock(); }, in_child);
}

Follower::~Follower() {
  if (last_ == this) stop();
  const std::lock_guard lock(lock_);
  if (last_ == this) last_ = nullptr;
}

void Follower::start() {
  locked([&](Ledger& ledger) { ledger.resume(last_.exchange(this) != this); });
  following_ = true;
  follow_allocators(true);
  listen_on_this_thread();
}

void Follower::stop() {
  if (const Follower* last = last_; last && last != this) return;
  following_ = false;
  follow_allocators(false);
  listen_on_this_thread();
  locked([](Ledger& ledger) { ledger.count_for(std::nullopt); });
}

[[gnu::flatten]] void note_allocation(c10::Device device, const void* block, Bytes size,
                                      const Reported* reported) {
  const int task = task_here();
  const auto origin = origin_here(device, task);
  Follower::tell([&](Ledger& ledger) {
    ledger.note_pass(task);
    const Origin where = origin.value_or(ledger.last_origin());
    ledger.allocated(id_of(device), address_of(block), size, where, reported);
    // An op's node is made before its result.
    if (where.is_skipped && origin && where.phase == Phase::forward && next_node_number() != 0) {
      ledger.note_node(next_node_number() - 1, where.scope);
    }
  });
}

[[gnu::flatten]] void note_free(c10::Device device, const void* block, Bytes size,
                                const Reported* reported) {
  Follower::tell([&](Ledger& ledger) {
    const int task = task_here();
    ledger.note_pass(task);
    ledger.freed(id_of(device), address_of(block), size, op_stamp(device), task != kNoTask,
                 reported);
  });
}

void note_refusal(c10::Device device, Bytes size, const Reported* reported) {
  const auto origin = origin_here(device, current_backward_task());
  const auto node = torch::autograd::get_current_node();
  Follower::tell([&](Ledger& ledger) {
    Origin where = origin.value_or(ledger.last_origin());
    if (where.is_skipped && where.phase == Phase::backward && node) {
      where.scope = ledger.maker_of(node->sequence_nr());
    }
    ledger.refused(id_of(device), size, where, reported);
  });
}

bool is_program_meta_work() {
  const ThreadState* state = ThreadState::if_observing();
  return !is_in_fake_kernel() && (!state || runs_the_program(*state));
}

}  // namespace flopsx::memory

#include "torch/scopes/forks.h"

namespace flopsx {
namespace {

// torch copies these slots to the threads that work for this one, and only its tests use this slot.
const auto kOriginSlot = c10::DebugInfoKind::TEST_INFO_2;

struct Origin final : c10::DebugInfoBase {
  Origin(std::weak_ptr<Recording> recording, Place place)
      : recording(std::move(recording)), place(place) {}

  const std::weak_ptr<Recording> recording;
  const Place place;
};

}  // namespace

ForkOrigin::ForkOrigin(ThreadState& state)
    : guard_(kOriginSlot, std::make_shared<Origin>(state.shared_recording(),
                                                   state.thread_recording->stack.top().place)) {
  state.recording()->may_have_forks.store(true, std::memory_order_relaxed);
}

void inherit_scope(ThreadState& state) {
  const auto* origin = dynamic_cast<const Origin*>(c10::ThreadLocalDebugInfo::get(kOriginSlot));
  const bool inherits = origin && origin->recording.lock().get() == state.recording();
  if (inherits || state.has_inherited)
    state.thread_recording->stack.inherit(inherits ? origin->place : Place{});
  state.has_inherited = inherits;
}

}  // namespace flopsx

#include "torch/taps/bypass.h"

#include <utility>
#include <vector>

namespace flopsx {
struct Bypass {
  c10::OperatorHandle op;
  const c10::KernelFunction* tap;
};
}  // namespace flopsx

// OperatorHandle keeps its entry private, but befriends this template, so a specialization can
// reach it.
template <>
class c10::TypedOperatorHandle<flopsx::Bypass> {
 public:
  static void set(const flopsx::Bypass& bypass, bool on) {
    const impl::OperatorEntry& entry = bypass.op.operatorDef_->op;
    // A function that another library has registered over the tap must not be skipped.
    if (!entry.lookup(DispatchKeySet(DispatchKey::BackendSelect))
             ._equalsBoxedAndUnboxed(*bypass.tap)) {
      return;
    }
    const_cast<DispatchKeyExtractor&>(entry.dispatchKeyExtractor())
        .setOperatorHasFallthroughForKey(DispatchKey::BackendSelect, on);
  }
};

namespace flopsx {
namespace {

using Switch = c10::TypedOperatorHandle<Bypass>;

std::vector<Bypass>& bypasses = *new std::vector<Bypass>;
bool is_bypassing = true;

}  // namespace

void allow_bypass(const c10::OperatorHandle& op, const c10::KernelFunction& tap) {
  Switch::set(bypasses.emplace_back(Bypass{op, &tap}), is_bypassing);
}

void forget_bypasses() { bypasses.clear(); }

void bypass_taps(bool on) {
  if (std::exchange(is_bypassing, on) == on) return;
  for (const Bypass& each : bypasses) Switch::set(each, on);
}

}  // namespace flopsx

// Carries a scripted module's scope to the threads that run what it forks with torch.jit.fork.
#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include "torch/thread/state.h"

namespace flopsx {

// While it lives, work that this thread forks belongs to the thread's present scope.
class ForkOrigin {
 public:
  explicit ForkOrigin(ThreadState& state);

 private:
  c10::DebugInfoGuard guard_;
};

// Gives a thread that is in no scope the scope of the module that forked its work, if any.
void inherit_scope(ThreadState& state);

}  // namespace flopsx

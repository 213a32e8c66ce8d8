// One thread's part of a recording. It outlives the thread, since another thread may still run this
// thread's autograd nodes.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/sequence_log.h"
#include "core/table.h"
#include "device/capture_state.h"
#include "device/time_source.h"
#include "recording/repeats.h"
#include "recording/scope_stack.h"
#include "recording/weights/gradient_ledger.h"
#include "recording/weights/update_watch.h"

namespace flopsx {

struct ThreadRecording {
  ThreadRecording(Table& table, const CaptureState& capture, ThreadTimer& timer,
                  std::uint32_t index)
      : capture(capture), stack(table, log, this->capture, timer), index(index) {}

  ThreadTimer& timer() const { return stack.timer(); }

  Repeats::Cursor repeat_cursor;
  // The packed key of the op that is running, or 0. Only other threads read it.
  std::atomic<std::uint64_t> running_op{0};
  UpdateWatch update;
  Table::Cursor account_cursor;
  SequenceLog log;
  CaptureState capture;
  ScopeStack stack;
  Table::Cursor op_cursor;
  GradientLedger::Cursor gradient_cursor;
  const std::uint32_t index;
  std::atomic<std::uint64_t> thread{0};
  std::atomic<ScopeId> open_regions{kOutside};  // for the workers that run this thread's backward
};

}  // namespace flopsx

// When each piece of work ran on its stream. A source lists these only for a timeline.
#pragma once

#include <cstdint>

#include "core/insert_only_map.h"
#include "core/journal.h"
#include "core/table.h"

namespace flopsx {

struct StreamWork {
  // If `kernel` is set, these two are on the source's timestamp() clock. Otherwise they are host
  // ticks.
  std::uint64_t launched;
  std::uint64_t start;
  std::uint64_t nanoseconds;
  const Row* row;
  std::int64_t stream;
  std::int32_t device;
  OpId kernel = kNoOp;
};

using WorkJournal = Journal<StreamWork>;
using WorkJournals = InsertOnlyMap<WorkJournal>;  // one for each writer, under a key of its choice

}  // namespace flopsx

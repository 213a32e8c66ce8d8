// The C interface through which the reader of traces uses the live profiler's code for kernel
// records. It is built as a library of its own, which needs neither torch nor Python.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>
#include <span>
#include <vector>

#include "device/kernels/kernel_names.h"
#include "device/kernels/occupancy.h"

namespace {

// One kernel, copy or fill. The three rows are indices, and -1 stands for none.
struct Work {
  std::int64_t start, end, launched, communicates, row, collective, idle_account;
};

}  // namespace

extern "C" {

// Sorts the work of one device, and adds the nanoseconds for which each row kept it busy or idle.
// Returns false if memory ran out.
[[gnu::visibility("default")]] bool flopsx_sweep(Work* first, std::int64_t count,
                                                 std::int64_t row_count, std::int64_t* busy,
                                                 std::int64_t* idle) try {
  const std::span work(first, static_cast<std::size_t>(count));
  std::ranges::stable_sort(work, {}, &Work::start);
  std::vector<flopsx::Row> rows(static_cast<std::size_t>(row_count));
  const auto row = [&](std::int64_t index) { return index < 0 ? nullptr : &rows[index]; };
  const auto time = [](std::int64_t value) { return static_cast<std::uint64_t>(value); };
  flopsx::Occupancy occupancy;
  for (const Work& each : work) {
    occupancy.add({time(each.start), time(each.end), time(each.launched), row(each.row),
                   row(each.collective), row(each.idle_account), 0, each.communicates != 0});
  }
  occupancy.settle();
  for (std::size_t index = 0; index < rows.size(); ++index) {
    busy[index] += static_cast<std::int64_t>(rows[index].busy_nanoseconds.load().value_or(0));
    idle[index] += static_cast<std::int64_t>(rows[index].wait_nanoseconds.load());
  }
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// Writes a kernel's short name, and returns whether it is a kernel of NCCL or RCCL.
[[gnu::visibility("default")]] bool flopsx_short_name(const char* symbol, char* name,
                                                      std::int64_t room) {
  const std::string found = flopsx::short_kernel_name(symbol);
  std::strncpy(name, found.c_str(), static_cast<std::size_t>(room - 1));
  return flopsx::is_collective_kernel(found);
}
}

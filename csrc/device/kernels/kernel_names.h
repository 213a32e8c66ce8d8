// Names for the rows of kernels that no op launched. Their ids lie above those of ops.
#pragma once

#include <string>
#include <string_view>

#include "core/table.h"

namespace flopsx {

inline constexpr OpId kFirstKernelName = 0xF0000;

struct KernelName {
  OpId id = kNoOp;
  bool communicates = false;
  bool computes = true;  // a kernel that computes has unknown FLOPs, so its row is uncounted
};

// Demangles a symbol and drops its template and function arguments, so that all instances of a
// template share a row.
std::string short_kernel_name(const char* symbol);
bool is_collective_kernel(std::string_view short_name);

// Any thread may call these.
KernelName kernel_name(const char* symbol);
std::string kernel_name_of(OpId id);

}  // namespace flopsx

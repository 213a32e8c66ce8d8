// The few parts of CUPTI's interface that flopsx uses, so that it builds without a CUDA toolkit.
//
// tests/device/test_cupti_headers.py checks these numbers against CUPTI's own headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace flopsx::activity {

// CUDA 12.0 to 12.9 have versions 18 to 28. The newest checked record layout is that of 13.5.
constexpr bool is_known_version(std::uint32_t version) {
  return (version >= 18 && version <= 28) || (version >= 130000 && version < 130600);
}

// Before this version, CUPTI may crash if it is refused a buffer.
inline constexpr std::uint32_t kFirstToTakeRefusal = 27;

inline constexpr std::uint32_t kCopy = 1, kFill = 2, kDriverCall = 4, kRuntimeCall = 5,
                               kKernel = 10, kPeerCopy = 22, kLink = 39;
inline constexpr std::uint32_t kOurIds = 5;  // CUSTOM2: torch.profiler uses CUSTOM0 and CUSTOM1
inline constexpr std::uint32_t kDriverDomain = 1, kRuntimeDomain = 2;
inline constexpr std::uint32_t kForcedFlush = 1;
inline constexpr int kNoMoreRecords = 12;

// Where the fields of each kind of record lie, in bytes. Every record begins with its kind.
struct WorkFields {
  std::size_t start, end, device, correlation, node, stream;
};
inline constexpr WorkFields kKernelFields{16, 24, 40, 92, 144, 48};
inline constexpr WorkFields kCopyFields{16, 24, 32, 44, 64, 40};  // also for memsets
inline constexpr WorkFields kPeerCopyFields{16, 24, 32, 60, 72, 40};
inline constexpr std::size_t kKernelName = 104;
inline constexpr std::size_t kLinkKind = 4, kLinkId = 8, kLinkCorrelation = 16;
inline constexpr std::size_t kCallEnd = 16, kCallCorrelation = 32;

}  // namespace flopsx::activity

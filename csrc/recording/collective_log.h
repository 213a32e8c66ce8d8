// The latest collectives of a process, and whether its device has reached them. It is kept in every
// step, observed or not, so that a hang can be explained.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "core/table.h"
#include "device/device_status.h"
#include "device/events/event_device.h"

namespace flopsx {

class CollectiveLog {
 public:
  static constexpr int kNoPeer = -1;

  struct Call {
    std::string group;
    int peer = kNoPeer;  // of a send or a receive, by its rank in the group
    OpId kind = kNoOp;
    std::uint64_t number = 0;
    std::uint64_t bytes = 0;
    std::uint64_t order = 0;     // among the calls of all groups
    RecordedEvent arrival = {};  // just before the call on its stream, until that has completed
  };

  // Call it before the collective is launched. A call without a number gets one here.
  void add(Call call, std::optional<DeviceId> where, EventDevice& device, DeviceStatus& status);

  // The latest calls of each group, and all that have not been reached, in their order.
  std::vector<Call> latest(EventDevice& device, DeviceStatus& status);

  std::atomic<bool> is_on{false};
  Counter calls;

 private:
  void poll(std::deque<Call>& calls, EventDevice& device, DeviceStatus& status);

  std::mutex mutex_;
  std::map<std::tuple<std::string, int, OpId>, std::deque<Call>> by_group_;
};

}  // namespace flopsx

#include "recording/collective_log.h"

#include <algorithm>

namespace flopsx {
namespace {

constexpr std::size_t kReachedCallsKept = 8, kMostCallsKept = 4096;

}  // namespace

void CollectiveLog::add(Call call, std::optional<DeviceId> where, EventDevice& device,
                        DeviceStatus& status) {
  const std::lock_guard lock(mutex_);
  calls.add(1);
  call.order = calls.load();
  auto& own = by_group_[{call.group, call.peer, call.peer == kNoPeer ? kNoOp : call.kind}];
  // Nobody numbers the calls with a peer, and not every back end numbers the others.
  if (call.number <= 1) call.number = own.empty() ? 1 : own.back().number + 1;
  if (own.size() >= 2 * kReachedCallsKept) poll(own, device, status);
  if (own.size() >= kMostCallsKept) return void(own.back().number = call.number);
  if (where) {
    status.attempt([&] {
      const StreamId stream = device.current_stream(*where);
      if (device.is_capturing(stream)) return;
      call.arrival.device = stream.device;
      device.record(call.arrival.event, stream);
    });
  }
  own.push_back(std::move(call));
}

void CollectiveLog::poll(std::deque<Call>& own, EventDevice& device, DeviceStatus& status) {
  std::size_t reached = 0;
  for (Call& call : own) {
    if (auto& [event, where] = call.arrival; event) {
      bool is_ready = false;
      status.attempt([&] {
        device.read_safely(call.arrival.device, [&] {
          is_ready = device.is_ready(call.arrival.event, call.arrival.device);
        });
      });
      if (!is_ready) break;
      device.return_to_pool({&event, 1}, where);
      event = nullptr;
    }
    ++reached;
  }
  if (reached > kReachedCallsKept)
    own.erase(own.begin(), own.begin() + reached - kReachedCallsKept);
}

std::vector<CollectiveLog::Call> CollectiveLog::latest(EventDevice& device, DeviceStatus& status) {
  const std::lock_guard lock(mutex_);
  std::vector<Call> all;
  for (auto& [key, own] : by_group_) {
    poll(own, device, status);
    all.insert(all.end(), own.begin(), own.end());
  }
  std::ranges::sort(all, {}, &Call::order);
  return all;
}

}  // namespace flopsx

#include "device/device_wait.h"

#include <algorithm>

namespace flopsx {

DeviceWait::DeviceWait(EventDevice& device, DeviceStatus& status, TimeSource& source,
                       std::uint8_t device_type)
    : device_(device), status_(status), source_(source) {
  status_.attempt([&] {
    source_.for_each_stream([&](const StreamId& stream) { add(stream); });
    std::optional<DeviceId> likely = status_.likely_device(device_);
    if (!likely && device_type != 0) likely = device_.device_in_use(device_type);
    if (likely) add(device_.current_stream(*likely));
  });
}

DeviceWait::~DeviceWait() {
  for (const End& end : ends_) device_.return_to_pool({&end.event, 1}, end.stream.device);
}

void DeviceWait::add(const StreamId& stream) {
  if (std::ranges::count(ends_, stream, &End::stream) || device_.is_capturing(stream)) return;
  End end{stream};
  device_.record(end.event, stream);
  ends_.push_back(end);
}

std::uint64_t DeviceWait::unfinished() {
  // An event that cannot be read, as after a fault or during some captures, is not waited for.
  const std::uint64_t pending = std::ranges::count_if(ends_, [&](const End& end) {
    bool is_pending = false;
    const DeviceId where = end.stream.device;
    status_.attempt([&] {
      device_.read_safely(where, [&] { is_pending = !device_.is_ready(end.event, where); });
    });
    return is_pending;
  });
  return pending ? pending + source_.unfinished() : 0;
}

}  // namespace flopsx

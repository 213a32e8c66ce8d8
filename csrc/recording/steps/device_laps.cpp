#include "recording/steps/device_laps.h"

#include <unistd.h>

#include <algorithm>

namespace flopsx {

DeviceLaps::DeviceLaps(EventDevice& device, DeviceStatus& status)
    : device_(device), status_(status), process_(getpid()) {}

DeviceLaps::~DeviceLaps() {
  release(last_);
  for (const Mark& mark : marks_) release(mark);
}

bool DeviceLaps::can_use_device() const { return !status_.faulted() && getpid() == process_; }

void DeviceLaps::release(const Mark& mark) {
  if (mark.event && mark.is_ours) device_.return_to_pool({&mark.event, 1}, mark.device);
}

void DeviceLaps::mark(Lap lap) {
  Mark mark{{}, lap};
  const auto record = [&] {
    std::optional<DeviceId> device = status_.likely_device(device_);
    if (!device && expected_) device = device_.device_in_use(expected_);
    if (!device) return;
    const StreamId stream = device_.current_stream(*device);
    if (device_.is_capturing(stream)) return;
    mark.device = stream.device;
    device_.record(mark.event, stream);
  };
  if (can_use_device()) status_.attempt(record);
  marks_.push_back(mark);
}

bool DeviceLaps::is_ready(const Mark& mark) {
  bool ready = false;
  status_.attempt([&] {
    device_.read_safely(mark.device, [&] { ready = device_.is_ready(mark.event, mark.device); });
  });
  return ready;
}

std::optional<double> DeviceLaps::seconds_to(const Mark& mark) {
  std::optional<double> seconds;
  if (!last_.event || last_.device != mark.device) return seconds;
  status_.attempt([&] {
    device_.read_safely(mark.device, [&] {
      // The previous event may be unfinished: it can be on another stream, or have been abandoned.
      if (!device_.is_ready(last_.event, mark.device)) return;
      seconds = std::max(0.0, device_.seconds_between(last_.event, mark.event, mark.device));
    });
  });
  return seconds;
}

void DeviceLaps::collect(Times& times) {
  while (!marks_.empty()) {
    const Mark& mark = marks_.front();
    if (!mark.event || !can_use_device() || marks_.size() > kMostPending) {
      pass(std::nullopt, times);
    } else if (is_ready(mark)) {
      pass(seconds_to(mark), times);
    } else if (!status_.faulted()) {
      return;
    }
  }
}

void DeviceLaps::pass(std::optional<double> seconds, Times& times) {
  release(last_);
  last_ = marks_.front();
  marks_.pop_front();
  const Lap lap = last_.lap;
  if (lap == Lap::part || lap == Lap::last_part) {
    open_ = open_ && seconds ? std::optional(*open_ + *seconds) : std::nullopt;
  }
  if (lap == Lap::last_part || lap == Lap::paused_at_end) times.push_back(open_);
  if (lap != Lap::part && lap != Lap::paused) open_ = 0;
}

std::optional<double> DeviceLaps::open_seconds() const {
  return marks_.empty() && last_.event ? open_ : std::nullopt;
}

}  // namespace flopsx

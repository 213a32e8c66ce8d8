#include "device/events/event_queue.h"

#include <cmath>
#include <thread>

#include "check.h"
#include "scripted_device.h"

using namespace flopsx;

namespace {

struct Fixture {
  explicit Fixture(std::uint64_t capacity, double seconds_per_tick)
      : queue(device, ScriptedDevice::kStream, capacity, {status, seconds_per_tick}, state) {
    queue.add({});
  }

  ScriptedDevice device;
  DeviceStatus status;
  std::atomic<std::uint64_t> most_ops{0};
  StreamState state{most_ops};
  EventQueue queue;
};

// Launches an op every `host_us`, each of which moves the stream on by `device_us`.
void launch(Row& row, int ops, Tick host_us, double device_us) {
  Fixture stream(1024, /*seconds_per_tick=*/1e-6);
  for (int op = 0; op < ops; ++op) {
    stream.device.clock += device_us * 1e-6;
    stream.queue.add({Interval::op, &row, op * host_us, nullptr, 0, (op + 1) * host_us});
  }
  stream.queue.poll();
}

bool is_near(std::optional<std::uint64_t> nanoseconds, double microseconds) {
  return std::abs(static_cast<double>(*nanoseconds) - 1e3 * microseconds) < 100;
}

}  // namespace

TEST(a_stream_that_moves_at_the_pace_of_the_host_is_waiting_for_it) {
  Row row;
  launch(row, 100, 15, 15);
  CHECK(is_near(row.device_nanoseconds.load(), 0));
  CHECK(is_near(row.wait_nanoseconds.load(), 1500) && is_near(row.launch_nanoseconds.load(), 1500));
}

TEST(a_stream_that_falls_behind_the_host_waits_only_for_the_first_launch) {
  Row row;
  launch(row, 100, 15, 400);
  CHECK(is_near(row.device_nanoseconds.load(), 40'000 - 15));
  CHECK(is_near(row.wait_nanoseconds.load(), 15));
}

TEST(a_stream_that_works_off_a_backlog_is_not_waiting) {
  Row row;
  launch(row, 100, 15, 3);
  CHECK(row.wait_nanoseconds.load() <= 2 * 3'000);  // the backlog may have ended in the last ops
}

TEST(events_are_reused_while_another_thread_drains) {
  constexpr std::uint64_t kOps = 200'000, kCapacity = 32;
  Fixture stream(kCapacity, 1e-9);
  EventQueue& queue = stream.queue;
  ScriptedDevice& device = stream.device;
  Row row, brief;
  {
    std::jthread reader([&](std::stop_token stop) {
      while (!stop.stop_requested()) queue.poll(/*is_final=*/true);
    });
    for (std::uint64_t op = 0; op < kOps; ++op) {
      while (queue.room() < 2) queue.poll();
      if (op % 3 == 0) queue.add({Interval::brief_op, &brief});
      device.clock += 0.25;
      queue.add({Interval::op, &row});
    }
  }
  queue.poll(/*is_final=*/true);
  CHECK(row.device_nanoseconds.load() == kOps * 250'000'000);
  CHECK(device.events.size() <= kCapacity + 1 && queue.unread_work() == 0);
}

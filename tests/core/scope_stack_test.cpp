#include "recording/scope_stack.h"

#include <thread>

#include "check.h"
#include "recording/recording.h"
#include "recording/snapshot.h"
#include "scripted_device.h"

using namespace flopsx;

namespace {

struct Fixture {
  Fixture() { thread_recording.stack.resume(0); }

  std::uint64_t push(ScopeId scope, Tick now) {
    Frame frame;
    frame.token = thread_recording.stack.new_token();
    frame.account = &recording.table.row({scope});
    frame.place.scope = scope;
    thread_recording.stack.push(frame, 0, now);
    return frame.token;
  }

  void pop(std::uint64_t token, Tick now) { thread_recording.stack.pop(token, 0, now); }
  std::uint64_t ticks(ScopeId scope) { return recording.table.row({scope}).host_ticks.load(); }

  ScriptedDevice device;
  Recording recording{true, device, events_of(device)};
  ThreadRecording& thread_recording = recording.join(1);
};

}  // namespace

TEST(each_tick_goes_to_one_scope) {
  Fixture f;
  const auto parent = f.push(1, 100);
  f.pop(f.push(2, 110), 140);
  f.pop(parent, 145);
  CHECK(f.ticks(kOutside) == 0 && f.ticks(1) == 15 && f.ticks(2) == 30);
}

TEST(a_frame_left_open_ends_with_its_parent) {
  Fixture f;
  const auto parent = f.push(1, 0);
  const auto child = f.push(2, 10);
  f.pop(parent, 30);
  f.pop(child, 90);
  CHECK(f.thread_recording.stack.empty() && f.ticks(1) == 10 && f.ticks(2) == 20);
}

TEST(a_pass_s_frame_is_charged_to_each_scope_that_it_is_moved_to) {
  Fixture f;
  const auto pass = f.push(1, 0);
  f.thread_recording.stack.move_top(2, f.recording.table.row({2}), 0, 14);
  f.pop(pass, 20);
  f.pop(f.push(1, 500), 510);
  CHECK(f.ticks(1) == 24 && f.ticks(2) == 6);
}

TEST(time_is_not_charged_while_paused) {
  Fixture f;
  const auto token = f.push(1, 0);
  f.thread_recording.stack.flush(10);
  f.thread_recording.stack.pause();
  f.thread_recording.stack.resume(1000);
  f.pop(token, 1005);
  CHECK(f.ticks(1) == 15);
}

TEST(threads_that_come_and_go_reuse_thread_recordings_and_lose_no_count) {
  ScriptedDevice device;
  Recording recording(true, device, events_of(device));
  std::jthread reader([&](std::stop_token stop) {
    while (!stop.stop_requested()) CHECK(Snapshot(recording).labels.size() <= 1);
  });
  for (std::uint64_t round = 0; round < 100; ++round) {
    std::vector<std::jthread> threads;
    for (std::uint64_t index = 1; index <= 8; ++index) {
      threads.emplace_back([&recording, thread = round * 8 + index] {
        ThreadRecording& thread_recording = recording.join(thread);
        thread_recording.log.enter(recording.scopes.child(kOutside, {Site::Kind::module, 2}), 0);
        thread_recording.log.enter(kOutside, 1);
        recording.table.row({1}).calls.add(1);
        CHECK(recording.thread_of(thread) == &thread_recording);
        recording.leave(thread_recording);
      });
    }
  }
  CHECK(Snapshot(recording).counts.at(0).values.at(0) == 800);
  CHECK(recording.has_reused_threads() && !recording.thread_of(1) && recording.thread_of(800));
}

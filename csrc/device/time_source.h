// The interface of a source of device times, which adds them to rows some time after the work ran.
//
// An op is timed between begin_op() and end_op(). A *span* is a period in which kernels may run
// without passing a tap (a compiled graph, a graph replay, a module when ops are not timed). The
// time in a span that no op claims goes to the row that owns the span.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/clock.h"
#include "core/table.h"
#include "device/stream_work.h"
#include "device/streams.h"

namespace flopsx {

// The scope and row that the next device work belongs to. Without a `row`, its kernels are listed
// by name.
struct Launcher {
  ScopeId scope = kOutside;
  Phase phase = Phase::forward;
  Row* row = nullptr;
  bool communicates = false;  // the row is a collective's
};

// The launcher of each node of a graph, in the order of capture.
using GraphNodes = std::vector<Launcher>;

// One thread's part of a source. The virtual methods are only called for work on a device.
class ThreadTimer {
 public:
  virtual ~ThreadTimer() = default;

  // Stands for an op that has begun. Zero means that the op is not timed.
  using Ticket = std::uintptr_t;
  virtual Ticket begin_op(const StreamId& stream, Tick now) = 0;
  virtual void end_op(Ticket ticket, Row& row, std::uint64_t bytes, Tick now) = 0;

  // Ends an op that cannot have launched a kernel.
  virtual void skip_op(Ticket ticket, Row& row, Tick now) = 0;

  // Makes sure that the owner has a span open on `stream`. A span that cannot be closed counts as a
  // dropped timing only if it `has_work`.
  virtual void open_span(const StreamId& stream, Tick now, bool has_work) = 0;

  // follow() tells a timer that `follows_scopes` that the thread has entered or left a scope.
  enum class Standing { in_scope, outside, unobserved };
  virtual void follow(const Launcher&, Standing) {}
  bool follows_scopes() const { return follows_scopes_; }

  // A graph is about to be replayed in the present scope. `nodes` is null if they are unknown.
  virtual void follow_graph(const GraphNodes*) {}

  // The host code of `account` ends here, at this depth of scopes. If end_code() returns true, the
  // caller goes on to check_code(), which finds out whether that code launched kernels directly.
  virtual bool end_code(const Row* /*account*/, std::size_t /*depth*/) { return false; }
  virtual void check_code(const StreamId&, Row* /*account*/, Tick /*began*/) {}

  // Notes that the stream may be made to wait, so the time until the next work is not charged.
  virtual void interrupt() = 0;

  // Drops the open spans, and treats the time since the last work as unknown.
  virtual void forget() = 0;

  // Ends the open spans. Spans opened from now on belong to `owner`, which may be null.
  void hand_over(Row* owner, bool communicates, Tick now) {
    if (has_open_span_) close_spans(now);
    owner_ = owner;
    owner_communicates_ = communicates;
  }
  Row* owner() const { return owner_; }

  // Until a thread works on a device, or is expected to, its changes of scope cost the timer
  // nothing.
  bool uses_device() const { return last_work_ != kNever; }
  void expect_work(Tick now) {
    if (!uses_device()) note_work(now);
  }

  // Notes that the host spent [start, end) in `account`. An idle gap on the device is charged to
  // the account with the longest such interval.
  void note_interval(Row* account, Tick start, Tick end) {
    if (!uses_device()) return;
    const Tick length = clock::between(start > last_work_ ? start : last_work_, end);
    if (length >= longest_interval_) {
      longest_interval_ = length;
      gap_account_ = account;
    }
  }

 protected:
  static constexpr Tick kNever = ~Tick{0};

  virtual void close_spans(Tick now) = 0;

  void note_work(Tick now) {
    last_work_ = now;
    longest_interval_ = 0;
    gap_account_ = nullptr;
  }

  Tick last_work_ = kNever;
  Row* owner_ = nullptr;
  bool owner_communicates_ = false;
  bool has_open_span_ = false;
  bool follows_scopes_ = false;
  Tick longest_interval_ = 0;
  Row* gap_account_ = nullptr;
};

struct SourceStatus {
  bool has_kernel_records = false;
  std::string gave_way;  // why events took over, if they did
  std::uint64_t records = 0;
  std::uint64_t lost = 0;
  std::uint64_t invalid = 0;
  std::uint64_t graph_records = 0;
};

class TimeSource {
 public:
  virtual ~TimeSource() = default;

  // Returns a thread's timer, which lives as long as the source.
  virtual ThreadTimer& timer_for(std::uint32_t thread_index) = 0;

  // set_active() says whether work is observed from now on. give_way() releases what the source
  // uses, because another tool needs it. After either, threads call timer_for() again.
  virtual void set_active(bool) {}
  virtual void give_way(const std::string&) {}

  // The program begins to capture a graph, ends a step, or stops the profile.
  virtual void note_capture() {}
  virtual void end_step() {}
  virtual void stop() {}

  // Makes the source also log each piece of work, for a timeline. Call it before any work.
  virtual void list_work_in(WorkJournals& journals) = 0;
  // The source's clock in nanoseconds, if its times are not host ticks. Zero if it has no clock
  // yet.
  virtual std::uint64_t timestamp() const { return 0; }

  // Adds the timings that are ready, if the source can do so at any moment. Never waits.
  virtual void collect() {}

  // The first event that the source recorded, if any. It stays valid for as long as the source
  // lives.
  virtual RecordedEvent first_event() const { return {}; }

  // Visits each stream that has had work, at least once.
  virtual void for_each_stream(const std::function<void(const StreamId&)>& visit) = 0;

  // The row of the work that the device is in, if the source can tell. Only for a stuck device.
  virtual const Row* oldest_unfinished() { return nullptr; }

  // A number that falls as the device gets through the pending work.
  virtual std::uint64_t unfinished() = 0;

  // Adds all the timings of finished work, and returns how many others there are. Never waits.
  virtual std::uint64_t drain() = 0;

  // Faults are in the DeviceStatus that the source was made with.
  virtual SourceStatus status() const { return {}; }
};

}  // namespace flopsx

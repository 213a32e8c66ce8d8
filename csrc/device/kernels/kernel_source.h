// Device times from CUPTI's records of each kernel, copy and fill.
//
// If the records are unavailable, or once another tool needs CUPTI, timing switches to events for
// the rest of the recording.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <thread>

#include "device/events/event_source.h"
#include "device/kernels/cupti.h"
#include "device/kernels/kernel_ledger.h"
#include "device/kernels/kernel_timer.h"

namespace flopsx {

class KernelSource final : public TimeSource {
 public:
  KernelSource(EventDevice& device, DeviceStatus& status, const EventLimits& limits, Table& table,
               bool counts_ops);
  ~KernelSource() override { cupti_.forget(ledger_); }

  ThreadTimer& timer_for(std::uint32_t thread_index) override;
  void set_active(bool active) override;
  void note_capture() override { has_seen_capture_ = true; }
  void end_step() override { events_.end_step(); }
  void stop() override;
  void for_each_stream(const std::function<void(const StreamId&)>& visit) override;
  void collect() override { events_.collect(); }
  const Row* oldest_unfinished() override { return events_.oldest_unfinished(); }
  std::uint64_t unfinished() override { return events_.unfinished(); }
  std::uint64_t drain() override;
  void give_way(const std::string& reason) override;
  SourceStatus status() const override;
  void list_work_in(WorkJournals& journals) override;
  std::uint64_t timestamp() const override { return has_started_ ? cupti_.timestamp() : 0; }

 private:
  friend KernelTimer;

  void fall_back(const std::string& reason);
  void note_stream(const StreamId& stream);
  bool is_starter() const { return starter_.load() == std::this_thread::get_id(); }

  Cupti& cupti_ = Cupti::instance();
  EventDevice& device_;
  DeviceStatus& status_;
  const std::uint32_t id_;
  EventSource events_;
  KernelLedger ledger_;
  InsertOnlyMap<KernelTimer> timers_{4};
  InsertOnlyMap<StreamId> streams_{4};
  std::atomic<std::uint32_t> period_{0};
  std::atomic<std::thread::id> starter_;
  std::atomic<bool> active_{false};
  std::atomic<bool> has_seen_capture_{false};
  std::atomic<bool> has_started_{false};
  std::atomic<bool> has_fallen_back_{false};
  std::string reason_;  // written once, before the flag above
};

}  // namespace flopsx

// Matches each kernel record with its launch, and adds the kernel's time to the table. It runs on
// whichever thread CUPTI delivers a buffer on, never within an op, and uses bounded memory.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <unordered_map>

#include "core/insert_only_map.h"
#include "core/table.h"
#include "device/device_status.h"
#include "device/kernels/cupti.h"
#include "device/kernels/kernel_names.h"
#include "device/kernels/occupancy.h"
#include "device/kernels/tickets.h"

namespace flopsx {

class KernelLedger final : public RecordReader {
 public:
  // At least kLaunches launches are remembered, and at most kWaiting records wait for their launch.
  static constexpr std::size_t kLaunches = 1 << 16;
  static constexpr std::size_t kWaiting = 1 << 17;

  KernelLedger(Table& table, DeviceStatus& status, bool counts_ops, std::uint32_t source)
      : table_(table), status_(status), counts_ops_(counts_ops), source_(source & 0xFFF) {}

  Tickets& tickets_of(std::uint32_t thread_index) { return tickets_.at({thread_index, 0}); }

  void on_link(std::uint32_t correlation, std::uint64_t tag) override;
  void on_launch(std::uint32_t correlation, std::uint64_t returned) override;
  void on_work(const DeviceWork& work, const char* name) override;
  void on_buffer_read(std::uint64_t lost) override;

  // Charges the records that can be matched, or all of them if `final`, and returns how many still
  // wait. Call it within Cupti::between_buffers().
  std::uint64_t settle(bool final);

  WorkJournal* journal = nullptr;  // only for a timeline
  Counter records;
  Counter graph_records;
  Counter lost;
  Counter invalid;

 private:
  struct Launch {
    std::optional<std::uint64_t> tag;
    std::optional<std::uint64_t> returned;
  };

  struct Work {
    DeviceWork record;
    KernelName name;
  };

  Launch& launch_for(std::uint32_t correlation);
  const Launch* find_launch(std::uint32_t correlation) const;
  bool try_to_charge(const Work& work, bool final);
  void charge(const Work& work, const Launcher& launcher, Row* idle_account,
              Occupancy::Stretch stretch);

  Table& table_;
  DeviceStatus& status_;
  const bool counts_ops_;
  const std::uint32_t source_;
  InsertOnlyMap<Tickets> tickets_{4};
  std::unordered_map<std::uint32_t, Launch> launches_;
  std::unordered_map<std::uint32_t, Launch> older_launches_;
  std::deque<Work> waiting_;
  std::map<std::uint32_t, Occupancy> devices_;
  std::uint32_t period_ = 0;  // the period of the latest tag
};

}  // namespace flopsx

// Tracks how much the rows of the table grow from one step to the next.
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_set>
#include <vector>

#include "core/table.h"
#include "recording/steps/step_statistics.h"

namespace flopsx {

// A list of the chosen rows, which is far quicker to go through than the table. It only grows.
class RowWatch {
 public:
  const std::vector<Key>& keys() const { return keys_; }

 protected:
  struct Watched {
    const Row* row;
    std::uint64_t seen;
  };

  template <class Chooses>
  void catch_up(const Table& table, Chooses chooses) {
    const std::uint64_t size = table.size();
    if (size == table_size_) return;
    table_size_ = size;
    table.for_each([&](const Key& key, const Row& row) {
      if (!chooses(key) || !known_.insert(&row).second) return;
      keys_.push_back(key);
      rows_.push_back({&row, 0});
    });
  }

  std::vector<Watched> rows_;
  std::vector<Key> keys_;

 private:
  std::uint64_t table_size_ = 0;
  Pool pool_;  // pool.h says why this avoids the heap
  std::pmr::unordered_set<const Row*> known_{&pool_};
};

// The host time of accounts and collectives.
class HostTimes : public RowWatch {
 public:
  // Returns, in `ticks`, the time that each row has gained since the last call.
  void read(const Table& table, std::vector<float>& ticks);
  // Like read(), but the next call still counts from the previous read().
  void peek(const Table& table, std::vector<float>& ticks);
};

// Finds the row whose device time grew the most beyond its usual growth per step. Device times
// arrive late and not step by step, so no full breakdown is possible.
class DeviceTimes : public RowWatch {
 public:
  // `finished` observed steps have ended on the device since the last call.
  std::optional<Slowdown> largest_slowdown(const Table& table, std::uint64_t finished);

 private:
  std::uint64_t steps_ = 0;
};

}  // namespace flopsx

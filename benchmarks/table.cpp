// The cost of adding one op to the table, beside a map guarded by a mutex.
#include "core/table.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

using namespace flopsx;

namespace {

constexpr unsigned kAdds = 2'000'000;
constexpr int kPairs = 9;

struct LockFree {
  void add(ScopeId scope, Table::Cursor& cursor) {
    Row& row = table.row({scope}, cursor);
    row.calls.add(1);
    row.host_ticks.add(100);
    row.bytes.add(4096);
    row.other_flops.add(512);
  }

  Table table;
};

struct Guarded {
  struct Totals {
    std::uint64_t calls = 0, ticks = 0;
    Count bytes = 0, flops = 0;
  };

  void add(ScopeId scope, Table::Cursor&) {
    const std::lock_guard lock(mutex);
    Totals& totals = map[Key{scope}.pack()];
    totals = {totals.calls + 1, totals.ticks + 100, totals.bytes + 4096, totals.flops + 512};
  }

  std::mutex mutex;
  std::unordered_map<std::uint64_t, Totals> map;
};

// The time of an add as one thread sees it, while every thread cycles through `keys` keys.
template <class Map>
double nanoseconds_per_add(unsigned threads, ScopeId keys, bool shared) {
  Map map;
  const auto start = std::chrono::steady_clock::now();
  {
    std::vector<std::jthread> workers;
    for (unsigned thread = 0; thread < threads; ++thread) {
      workers.emplace_back([&map, keys, first = shared ? 0 : thread * keys] {
        Table::Cursor cursor;
        for (unsigned add = 0; add < kAdds; ++add) map.add(first + add % keys, cursor);
      });
    }
  }
  const std::chrono::duration<double, std::nano> elapsed = std::chrono::steady_clock::now() - start;
  return elapsed.count() / kAdds;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void compare(unsigned threads, ScopeId keys, bool shared) {
  std::vector<double> ours, theirs, ratios;
  for (int pair = 0; pair < kPairs; ++pair) {
    ours.push_back(nanoseconds_per_add<LockFree>(threads, keys, shared));
    theirs.push_back(nanoseconds_per_add<Guarded>(threads, keys, shared));
    ratios.push_back(theirs.back() / ours.back());
  }
  std::printf("| %u | %u%s | %.1f | %.1f | %.2f |\n", threads, keys,
              threads == 1 ? ""
              : shared     ? ", shared"
                           : " each",
              median(ours), median(theirs), median(ratios));
}

}  // namespace

int main() {
  std::puts(
      "\n| threads | keys | table, ns an add | mutex and map, ns | ratio |\n|---|---|---|---|---|");
  const unsigned cores = std::max(2u, std::thread::hardware_concurrency());
  compare(1, 1000, true);
  compare(cores, 1000, false);
  compare(cores, 1000, true);
  compare(cores, 1, true);
}

#include "core/table.h"

#include <array>
#include <thread>

#include "check.h"
#include "core/scope_tree.h"
#include "recording/repeats.h"

using namespace flopsx;

namespace {

constexpr unsigned kThreads = 16;

template <class Work>
void on_many_threads(Work work) {
  std::vector<std::jthread> threads;
  for (unsigned index = 0; index < kThreads; ++index) threads.emplace_back(work, index);
}

std::size_t row_count(const Table& table) {
  std::size_t rows = 0;
  table.for_each([&](const Key&, const Row&) { ++rows; });
  return rows;
}

}  // namespace

TEST(a_key_survives_packing) {
  const Key key = Key::unpack(
      Key{0xFFFFFF, Phase::optimizer, 0xFFFFF, Accuracy::uncounted, kNoDtype, 20}.pack());
  CHECK(key.scope == 0xFFFFFF && key.phase == Phase::optimizer && key.op == 0xFFFFF);
  CHECK(key.accuracy == Accuracy::uncounted && key.dtype == kNoDtype && key.device == 20);
}

TEST(a_counter_is_exact_past_64_bits) {
  WideCounter counter;
  Count expected = 0;
  for (const Count amount : {Count{1}, Count{~std::uint64_t{0}}, Count{1} << 62, Count{3} << 63,
                             (Count{5} << 90) + 7, (Count{1} << 62) - 1}) {
    for (int repeat = 0; repeat < 9; ++repeat) {
      counter.add(amount);
      expected += amount;
      CHECK(counter.load() == expected);
    }
  }
}

TEST(a_counter_never_falls_while_threads_carry) {
  constexpr Count kAmount = (Count{1} << 47) + 1;
  constexpr unsigned kAdds = 60'000;
  WideCounter counter;
  std::jthread reader([&](std::stop_token stop) {
    for (Count last = 0; !stop.stop_requested();) {
      const Count now = counter.load();
      CHECK(now >= last && now % kAmount == 0);
      last = now;
    }
  });
  on_many_threads([&](unsigned) {
    for (unsigned add = 0; add < kAdds; ++add) counter.add(kAmount);
  });
  CHECK(counter.load() == kAmount * kAdds * kThreads);
  CHECK(counter.load() >> 64 == 7);
}

// Far more keys than the first level holds, so it grows while every thread races for every key.
TEST(totals_are_exact_while_threads_insert_add_and_snapshot) {
  constexpr ScopeId kKeys = 50'000;
  constexpr Count kMacs = Count{1} << 61;
  Table table;
  std::jthread reader([&](std::stop_token stop) {
    std::vector<std::uint64_t> last(kKeys);
    while (!stop.stop_requested()) {
      table.for_each([&](const Key& key, const Row& row) {
        const std::uint64_t calls = row.calls.load();
        CHECK(calls >= last[key.scope] && calls <= kThreads);
        last[key.scope] = calls;
      });
    }
  });
  on_many_threads([&](unsigned thread) {
    Table::Cursor cursor;
    for (ScopeId index = 0; index < kKeys; ++index) {
      const ScopeId scope = thread % 2 ? index : kKeys - 1 - index;
      Row& row = table.row({scope}, cursor);
      row.calls.add(1);
      row.bytes.add(scope);
      row.macs.add(kMacs);
    }
  });
  CHECK(row_count(table) == kKeys);
  table.for_each([&](const Key& key, const Row& row) {
    CHECK(row.calls.load() == kThreads);
    CHECK(row.bytes.load() == Count{key.scope} * kThreads);
    CHECK(row.macs.load() == Count{2} << 64);
  });
}

TEST(rows_follow_the_keys_and_not_the_steps) {
  Table table;
  Table::Cursor cursor;
  for (std::int64_t step = 0; step < 10'000; ++step) {
    const std::array<std::int64_t, 3> shapes{1, step % 5000, kEndOfOperand};
    table.row({1, Phase::forward, 7}, shapes, cursor).calls.add(1);
  }
  CHECK(row_count(table) == Table::kShapesPerKey + 1);
  table.for_each([](const Key&, const Row& row) {
    CHECK(row.calls.load() == (row.shapes.empty() ? 10'000 - 2 * Table::kShapesPerKey : 2));
  });
}

TEST(threads_agree_on_scopes) {
  ScopeTree tree;
  std::array<std::vector<ScopeId>, kThreads> chains;
  on_many_threads([&](unsigned thread) {
    ScopeId scope = kOutside;
    for (SiteNumber site = 2; site < 4000; ++site) {
      const ScopeId child =
          tree.child(scope, {site % 2 ? Site::Kind::region : Site::Kind::module, site});
      CHECK(child > scope);
      chains[thread].push_back(scope = child);
    }
  });
  for (const auto& chain : chains) CHECK(chain == chains[0]);
  CHECK(tree.innermost_module(chains[0].back()) == 3998);  // 3999 is a region
}

TEST(repeats_add_up_while_they_are_settled) {
  Table table;
  Repeats repeats;
  Row &row = table.row({1}), &again = table.row({2});
  constexpr std::uint64_t kMacs = std::uint64_t{1} << 62;
  on_many_threads([&](unsigned thread) {
    repeats.remember({1}, 7, thread, {&row, 3, 0, kMacs}, {&again, 0, 5}, 0);
    Repeats::Cursor cursor;
    for (int call = 0; call < 1000; ++call) {
      repeats.find({1}, 7, thread, cursor)->add(2);
      if (thread < 2 && call % 10 == 0) repeats.settle();
    }
  });
  repeats.settle();
  const Count calls = kThreads * 1000;
  CHECK(row.calls.load() == calls && row.host_ticks.load() == 2 * calls);
  CHECK(row.bytes.load() == 3 * calls && row.macs.load() == kMacs * calls);
  CHECK(again.calls.load() == 0 && again.other_flops.load() == 5 * calls);
}

// The aggregation table: one row of running totals for each distinct key.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>

#include "core/frequent_shapes.h"
#include "core/insert_only_map.h"
#include "core/metrics.h"

namespace flopsx {

using ScopeId = std::uint32_t;
using OpId = std::uint32_t;

inline constexpr ScopeId kOutside = 0;  // the scope of work in no module and no region
inline constexpr unsigned kScopeBits = 24;
inline constexpr OpId kNoOp = 0;  // marks a scope's account: its calls and its time, ops included

inline constexpr std::uint8_t kNoDtype = 0xFF;

enum class Phase : std::uint8_t { forward, backward, recompute, optimizer };
// A collective's row has no arithmetic, and its bytes went between ranks.
enum class Accuracy : std::uint8_t { exact, upper_bound, uncounted, collective };

struct Key {
  ScopeId scope = kOutside;
  Phase phase = Phase::forward;
  OpId op = kNoOp;
  Accuracy accuracy = Accuracy::exact;
  std::uint8_t dtype = 0;
  std::uint8_t device = 0;

  std::uint64_t pack() const {
    using Word = std::uint64_t;
    return Word{scope} << 40 | Word{op} << 20 | static_cast<Word>(phase) << 18 |
           static_cast<Word>(accuracy) << 16 | Word{dtype} << 8 | device;
  }

  static Key unpack(std::uint64_t word) {
    return {static_cast<ScopeId>(word >> 40),        static_cast<Phase>(word >> 18 & 3),
            static_cast<OpId>(word >> 20 & 0xFFFFF), static_cast<Accuracy>(word >> 16 & 3),
            static_cast<std::uint8_t>(word >> 8),    static_cast<std::uint8_t>(word)};
  }
};

// The sizes of the operands of a contraction (a matrix multiplication, convolution or attention).
// Each operand's sizes end with kEndOfOperand.
using Shapes = std::span<const std::int64_t>;
inline constexpr std::int64_t kEndOfOperand = -1;

struct Row : Totals {
  explicit Row(Shapes shapes = {}) : shapes(shapes) {}

  Counter shapes_seen;
  Counter repeats_known;
  const Shapes shapes;
  // For a collective: its group's sequence number after the latest call, or 0 if that is unknown.
  std::atomic<std::uint64_t> sequence{0};
  // What device events have shown. For an op: the most bytes with which its kernels were too brief
  // to time, and for how many calls running. For an account: how many more times its code is
  // checked for direct launches.
  std::atomic<std::uint64_t> brief_bytes{0};
  std::atomic<std::uint32_t> brief_calls{0};
  std::atomic<std::uint32_t> launch_checks{0};
  // For an op, with source lines: the line of a large call, and that call's size plus one.
  std::atomic<std::uint32_t> line{0};
  std::atomic<std::uint64_t> line_size{0};
};

class Table {
 public:
  // Further shapes share the key's row without shapes, so that a decode loop cannot grow the table.
  // A shape that comes to make up a good part of that row's calls still gets a row of its own.
  static constexpr std::uint64_t kShapesPerKey = 16;

  using Cursor = InsertOnlyMap<Row>::Cursor;

  explicit Table(std::size_t buckets = 1024) : rows_(buckets) {}

  [[gnu::noinline]] Row& row(const Key& key) { return rows_.at({key.pack(), 0}); }

  Row& row(const Key& key, Cursor& cursor) {
    Row* known = rows_.find({key.pack(), 0}, cursor);
    return known ? *known : row(key);
  }

  Row& row(const Key& key, Shapes shapes, Cursor& cursor) {
    std::uint64_t hash = 0;
    for (const std::int64_t size : shapes) hash = mix_bits(hash + 2 + size);
    const MapKey shaped{key.pack(), hash | 1};
    Row* known = rows_.find(shaped, cursor);
    return known ? *known : row_for_new_shapes(key, shaped, shapes);
  }

  std::uint64_t size() const { return rows_.size(); }

  // Safe while other threads add. Each total is then exact for some moment during the call.
  template <class Visit>
  void for_each(Visit visit) const {
    rows_.for_each([&](const MapKey& key, const Row& row) { visit(Key::unpack(key.first), row); });
  }

 private:
  [[gnu::noinline]] Row& row_for_new_shapes(const Key& key, const MapKey& shaped, Shapes shapes) {
    Row& plain = row(key);
    if (plain.shapes_seen.load() >= kShapesPerKey) {
      const std::uint64_t lead = std::max(kShapesPerKey, plain.calls.load() / 8);
      if (!frequent_.at({shaped.first, 0}).vote(shaped.second, lead)) return plain;
    }
    plain.shapes_seen.add(1);
    std::int64_t* kept = rows_.pool().take<std::int64_t>(shapes.size());
    std::ranges::copy(shapes, kept);
    return rows_.at(shaped, Shapes(kept, shapes.size()));
  }

  InsertOnlyMap<Row> rows_;
  InsertOnlyMap<FrequentShapes> frequent_{4};
};

}  // namespace flopsx

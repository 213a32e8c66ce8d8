// Tracks the live blocks of memory, the owner of each, and what each owner had at the peak.
//
// A new peak copies nothing. Instead, an owner saves its figures the first time that they change
// after a peak. When a block is reclassified, for example as a gradient, the saved figures are
// corrected too.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory_resource>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/pool.h"
#include "core/scope_tree.h"
#include "core/table.h"
#include "recording/memory/address_map.h"
#include "recording/memory/largest_samples.h"

namespace flopsx::memory {

using Bytes = std::int64_t;
using Address = std::uintptr_t;

// What a block is used for. kBefore is a block whose allocation was not seen.
enum Use : std::uint8_t {
  kParameters,
  kBuffers,
  kGradients,
  kOptimizer,
  kActivations,
  kTemporaries,
  kBefore,
  kUses
};
using ByUse = std::array<Bytes, kUses>;

// The points in time whose memory use is kept: the peak of the steps, the peak of excluded work,
// and the last allocation that failed.
enum MarkKind : std::uint8_t { kSteps, kExcluded, kRefusal, kMarkKinds };

// Identifies a module's parameter or buffer. The Python layer numbers them from 1.
using Holder = std::uint32_t;

struct DeviceId {
  std::uint8_t type;
  std::int8_t index;
  bool operator==(const DeviceId&) const = default;
};

// Where an allocation is made.
struct Origin {
  ScopeId scope = kOutside;
  Phase phase = Phase::forward;
  Use use = kBefore;
  bool is_between_calls = false;  // outside any module, while nothing is recorded for backward
  // If not 0, an op's stamp: only blocks that outlive that op count toward a peak.
  std::uint64_t op = 0;
  // A step that is not observed has no scopes, so `scope` is then the site of the running module.
  bool is_skipped = false;
};

// The totals that an allocator reports, which include blocks that the ledger never saw.
struct Reported {
  Bytes allocated;
  Bytes reserved;
};

// The bytes of a block that one tensor uses. `block_size` is needed if the block is not yet known.
struct Extent {
  DeviceId device;
  Address block;
  Bytes block_size;
  Bytes offset;
  Bytes size;
  // Empty if the ledger will be told when the block is freed. Otherwise the ledger has to ask.
  std::function<bool()> is_alive;
};

// A scope in one phase, or a holder, on one device.
struct Owner {
  DeviceId device;
  std::optional<Holder> holder;
  ScopeId scope = kOutside;
  Phase phase = Phase::forward;
  bool is_skipped = false;  // as in Origin
  std::uint64_t key = 0;
  // The owners that allocated and freed next, the last time. They likely will again, so they are
  // prefetched.
  Owner* next_to_allocate = nullptr;
  Owner* next_to_free = nullptr;
  alignas(64) ByUse live{};
  std::uint64_t saved_until = 0;  // the time of the latest mark that `saved` includes
  std::array<ByUse, kMarkKinds> saved{};
  Bytes after_first_step = 0;
  Bytes after_last_step = 0;
};

struct Mark {
  std::uint64_t time = 0;  // 0 if the mark was never set
  Bytes bytes = 0;
  Bytes reserved = 0;  // the most that the allocator had reserved
  Origin origin;
};

// How the live bytes at the end of a step develop from step to step.
struct Trend {
  std::int64_t first_step = 0;
  std::int64_t last_step = 0;
  std::int64_t ends = 0;
  std::int64_t highs = 0;
  std::int64_t falls = 0;
  Bytes first = 0;
  Bytes last = 0;
  Bytes highest = 0;
  std::uint64_t first_time = 0;
  std::uint64_t last_time = 0;
};

struct DeviceSummary {
  DeviceId id;
  bool has_reported = false;  // whether the device's allocator has reported anything
  std::array<Mark, kMarkKinds> marks;
  Trend trend;
  Bytes refused = 0;
  Bytes optimizer_peak = 0;
};

// How many tensors have been assigned to holders, and how many of them, gradients apart, were
// freed.
using Turnover = std::pair<std::uint64_t, std::uint64_t>;

struct Summary {
  std::vector<DeviceSummary> devices;
  std::vector<Owner> owners;                         // with all of `saved` up to date
  LargestSamples activations, gradients, optimizer;  // each sample is indexed by owner
};

// Not thread-safe: the caller must lock.
class Ledger {
 public:
  void allocated(DeviceId id, Address address, Bytes size, const Origin& origin,
                 const Reported* reported);
  void freed(DeviceId id, Address address, Bytes size, std::uint64_t op, bool in_backward,
             const Reported* reported);
  void refused(DeviceId id, Bytes size, const Origin& origin, const Reported* reported);

  // Assigns the bytes to `holder`, unless they already have a holder. Returns their holder.
  Holder hold(const Extent& extent, Holder holder, Use use);
  std::optional<Holder> holder_of(const Extent& extent);

  // Adds the block of a tensor that the program uses, unless it is known. `origin` is given if the
  // block has just arrived from another process.
  void note_use(const Extent& extent, const Origin* origin);

  // In a step that is not observed, a module is known only by its address.
  void name_module(Address module, SiteNumber site) { sites_.add(module).first = site; }
  SiteNumber site_of(Address module, SiteNumber otherwise);
  // In such a step, records that the autograd nodes up to this number were made in this module.
  void note_node(std::uint64_t number, SiteNumber site);
  SiteNumber maker_of(std::uint64_t number) const;

  // Resumes after a period in which allocations were missed. Frees were missed too: on every device
  // if `all_frees_missed`, and otherwise on the devices that report totals.
  void resume(bool all_frees_missed);

  // Chooses the peak that allocations count toward from now on, if any.
  void count_for(std::optional<MarkKind> kind);
  // Call this before each allocation and free. Backward passes are numbered as they begin.
  void note_pass(int number) {
    if (number > newest_pass_) [[unlikely]]
      begin_backward(number);
  }
  void end_step(std::int64_t index);

  const Origin& last_origin() const { return last_origin_; }
  Turnover turnover();
  Summary summary();

 private:
  struct Part {
    Owner* owner;
    Bytes offset;
    Bytes size;
    Use use;
  };

  struct HeldPart : Part {
    HeldPart* next;
  };

  struct Block {
    Part rest;  // the bytes that no holder has
    std::uint64_t born;
    HeldPart* held;
    bool is_of_unknown_age;  // so it may have been there all along, and is no sign of growth
  };

  struct Device : DeviceSummary {
    Device(DeviceId id, Pool& pool, std::pmr::memory_resource* memory)
        : DeviceSummary{id}, blocks(pool), owners(pool), unreported(memory) {}

    Bytes total() const { return reported ? reported->allocated : known; }

    Bytes known = 0;
    Bytes of_unknown_age = 0;
    std::uint64_t optimizer_peak_time = 0;
    std::uint64_t last_mark = 0;
    std::optional<Reported> reported;
    Origin unsettled;
    Owner* last_to_allocate = nullptr;
    Owner* last_to_free = nullptr;
    AddressMap<Block> blocks;
    AddressMap<Owner*> owners;
    // Blocks whose frees are not reported, such as mapped files and shared memory.
    std::pmr::unordered_map<Address, std::function<bool()>> unreported;
  };

  struct NodeRun {
    std::uint64_t first;
    std::uint64_t last;
    SiteNumber site;
  };

  std::pmr::polymorphic_allocator<> allocator() { return &recycled_; }
  Device& device_of(DeviceId id);
  [[gnu::noinline]] Device& find_device(DeviceId id);
  Owner& owner_of(Device& device, std::optional<Holder> holder, const Origin& origin);
  Owner& allocating_owner(Device& device, const Origin& origin);
  Block* find_alive(Device& device, const Extent& extent);
  Block& adopt(Device& device, const Extent& extent);
  [[gnu::noinline]] void drop_freed(Device& device);
  [[gnu::noinline]] void begin_backward(int number);
  bool was_kept(const Block& block) const;
  void release(Device& device, const Block& block);
  [[gnu::noinline]] void release_held(Device& device, HeldPart* part);
  void forget(Device& device, Address address);
  [[gnu::noinline]] static void save(const Device& device, Owner& owner);
  static void add(Device& device, const Part& part, Bytes sign, std::uint64_t since);
  void look_for_peak(Device& device, const Origin& origin);
  void settle(Device& device, std::uint64_t op);
  void sample(LargestSamples& samples, Use use);
  [[gnu::noinline]] void sample_holdings();

  Pool pool_;
  std::pmr::unsynchronized_pool_resource recycled_{&pool_};
  std::deque<Device> devices_;
  std::pmr::deque<Owner> owners_{&pool_};
  AddressMap<SiteNumber> sites_{pool_};
  std::pmr::deque<NodeRun> nodes_{&recycled_};
  Device* last_device_ = nullptr;
  Origin last_origin_;
  std::optional<MarkKind> counting_;

  std::uint64_t time_ = 0;  // a logical clock, which advances with each block and each mark
  std::uint64_t resumed_ = 0;
  std::uint64_t backward_began_ = 0;
  std::uint64_t left_model_ = 0;
  int newest_pass_ = -1;
  Turnover turnover_;

  bool holdings_grew_ = false;
  LargestSamples activations_, gradients_, optimizer_;
  LargestSamples::Sample scratch_;
};

}  // namespace flopsx::memory

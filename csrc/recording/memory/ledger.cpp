#include "recording/memory/ledger.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace flopsx::memory {
namespace {

constexpr std::uint64_t kOnlyNow = std::numeric_limits<std::uint64_t>::max();
constexpr std::size_t kMostNodeRuns = 1 << 15;

Bytes sum_of(const ByUse& bytes) { return std::reduce(bytes.begin(), bytes.end()); }

std::uint64_t key_of(const Origin& origin) {
  return (std::uint64_t{origin.scope} << 3 | origin.is_skipped << 2 |
          static_cast<unsigned>(origin.phase)) +
         1;
}

void prefetch(const Owner* owner) {
  if (!owner) return;
  __builtin_prefetch(owner, /*for writing=*/1);
  __builtin_prefetch(&owner->live, 1);
}

}  // namespace

void Ledger::allocated(DeviceId id, Address address, Bytes size, const Origin& origin,
                       const Reported* reported) {
  Device& device = device_of(id);
  settle(device, origin.op);
  const Part whole{&allocating_owner(device, origin), 0, size, origin.use};
  const auto [block, is_new] = device.blocks.add(address);
  if (!is_new) [[unlikely]] {  // the previous block at this address was freed unseen
    release(device, block);
    device.unreported.erase(address);
  }
  block = {whole, ++time_};
  if (origin.is_between_calls) left_model_ = time_;
  add(device, whole, 1, kOnlyNow);
  device.has_reported = true;
  if (reported) device.reported = *reported;
  last_origin_ = origin;
  if (origin.op) {
    device.unsettled = origin;
  } else {
    look_for_peak(device, origin);
  }
}

void Ledger::freed(DeviceId id, Address address, Bytes size, std::uint64_t op, bool in_backward,
                   const Reported* reported) {
  Device& device = device_of(id);
  settle(device, op);
  if (reported) {
    if (!device.reported) {  // the allocator's total before this free was not known
      device.reported = Reported{reported->allocated + size, reported->reserved};
      device.has_reported = true;
      look_for_peak(device, {});
    }
    device.reported = *reported;
  }
  auto* const slot = device.blocks.find(address);
  if (!slot) return;
  Block& block = slot->value;
  if (Owner* owner = block.rest.owner;
      owner != device.last_to_allocate && owner != device.last_to_free) {
    if (device.last_to_free) device.last_to_free->next_to_free = owner;
    prefetch((device.last_to_free = owner)->next_to_free);
  }
  if (block.held && !in_backward) sample_holdings();
  if (block.born < device.last_mark && block.rest.use == kActivations && !was_kept(block)) {
    add(device, block.rest, -1, block.born);
    block.rest.use = kTemporaries;
    add(device, block.rest, 1, block.born);
  }
  release(device, block);
  device.blocks.erase(*slot);
}

// Whether a block was kept for backward, or beyond the model's call as a key-value cache is.
bool Ledger::was_kept(const Block& block) const {
  const Owner& owner = *block.rest.owner;
  if (owner.phase != Phase::forward) return last_origin_.phase != Phase::recompute;
  return block.born < backward_began_ || (block.born < left_model_ && owner.scope != kOutside);
}

void Ledger::refused(DeviceId id, Bytes size, const Origin& origin, const Reported* reported) {
  Device& device = device_of(id);
  device.has_reported = true;
  if (reported) device.reported = *reported;
  device.refused = size;
  drop_freed(device);
  const Bytes reserved = device.reported ? device.reported->reserved : 0;
  device.marks[kRefusal] = {device.last_mark = ++time_, device.total(), reserved, origin};
  backward_began_ = time_;  // blocks that the exception frees while unwinding were not temporaries
}

Holder Ledger::hold(const Extent& extent, Holder holder, Use use) {
  Device& device = device_of(extent.device);
  Block* const known = find_alive(device, extent);
  Block& block = known ? *known : adopt(device, extent);
  if (const auto first = holder_of(extent)) return *first;
  // A tensor that fills its storage also gets the padding that the allocator added.
  const Bytes size =
      extent.size < extent.block_size ? std::min(extent.size, block.rest.size) : block.rest.size;
  const Part part{&owner_of(device, holder, {}), extent.offset, size, use};
  block.held = allocator().new_object<HeldPart>(HeldPart{part, block.held});
  add(device, {block.rest.owner, 0, size, block.rest.use}, -1, block.born);
  block.rest.size -= size;
  if (block.is_of_unknown_age) device.of_unknown_age -= size;
  add(device, part, 1, block.born);
  ++turnover_.first;
  holdings_grew_ = true;
  if (!known) look_for_peak(device, {});
  return holder;
}

std::optional<Holder> Ledger::holder_of(const Extent& extent) {
  const auto* const slot = device_of(extent.device).blocks.find(extent.block);
  for (const HeldPart* part = slot ? slot->value.held : nullptr; part; part = part->next) {
    if (part->offset == extent.offset) return part->owner->holder;
  }
  return std::nullopt;
}

void Ledger::note_use(const Extent& extent, const Origin* origin) {
  Device& device = device_of(extent.device);
  if (find_alive(device, extent)) return;
  if (!extent.is_alive) {
    adopt(device, extent);
    return look_for_peak(device, {});
  }
  // Memory that torch did not allocate, such as a NumPy array, may be new, so it counts from now
  // on.
  const Origin last = last_origin_;
  allocated(extent.device, extent.block, extent.block_size, origin ? *origin : Origin{}, nullptr);
  last_origin_ = last;
  device.unreported[extent.block] = extent.is_alive;
  if (origin) return;
  device.blocks.find(extent.block)->value.is_of_unknown_age = true;
  device.of_unknown_age += extent.block_size;
}

SiteNumber Ledger::site_of(Address module, SiteNumber otherwise) {
  const auto* const slot = sites_.find(module);
  return slot ? slot->value : otherwise;
}

void Ledger::note_node(std::uint64_t number, SiteNumber site) {
  if (!nodes_.empty() && nodes_.back().last == number) return;
  const bool follows = !nodes_.empty() && nodes_.back().last < number;
  if (follows && nodes_.back().site == site) {
    nodes_.back().last = number;
    return;
  }
  nodes_.push_back({follows ? nodes_.back().last + 1 : number, number, site});
  if (nodes_.size() > kMostNodeRuns) nodes_.pop_front();
}

SiteNumber Ledger::maker_of(std::uint64_t number) const {
  const auto run = std::find_if(nodes_.rbegin(), nodes_.rend(), [&](const NodeRun& each) {
    return each.first <= number && number <= each.last;
  });
  return run == nodes_.rend() ? kNoSite : run->site;
}

// Returns the extent's block if it is known, and not an earlier one that had its address.
Ledger::Block* Ledger::find_alive(Device& device, const Extent& extent) {
  if (const auto entry = device.unreported.find(extent.block); entry != device.unreported.end()) {
    if (!entry->second()) {
      forget(device, extent.block);
      device.unreported.erase(entry);
    }
  }
  auto* const slot = device.blocks.find(extent.block);
  return slot ? &slot->value : nullptr;
}

// Adds a block whose allocation was not seen. It predates tracking, so it was alive at the peaks
// too.
Ledger::Block& Ledger::adopt(Device& device, const Extent& extent) {
  const Part whole{&owner_of(device, std::nullopt, {}), 0, extent.block_size, kBefore};
  Block& block = device.blocks.add(extent.block).first = {whole, resumed_};
  add(device, whole, 1, resumed_);
  if (extent.is_alive) device.unreported[extent.block] = extent.is_alive;
  if (!device.reported) {
    for (Mark& mark : device.marks) mark.bytes += mark.time > resumed_ ? whole.size : 0;
    if (device.optimizer_peak_time > resumed_) device.optimizer_peak += whole.size;
    Trend& trend = device.trend;
    if (trend.first_time > resumed_) trend.first += whole.size;
    if (trend.last_time > resumed_) {
      trend.last += whole.size;
      trend.highest += whole.size;
    }
  }
  return block;
}

// Call this before a total is recorded.
void Ledger::drop_freed(Device& device) {
  std::erase_if(device.unreported, [&](const auto& entry) {
    const bool is_freed = !entry.second();
    if (is_freed) forget(device, entry.first);
    return is_freed;
  });
}

Turnover Ledger::turnover() {
  for (Device& device : devices_) drop_freed(device);
  return turnover_;
}

void Ledger::resume(bool all_frees_missed) {
  resumed_ = ++time_;
  for (Device& device : devices_) {
    if (!all_frees_missed && !device.reported) continue;
    device.blocks.drain([&](const Block& block) { release(device, block); });
    device.unreported.clear();
    if (device.reported) device.reported = Reported{};
  }
}

void Ledger::count_for(std::optional<MarkKind> kind) {
  if (kind == counting_) return;
  for (Device& device : devices_) settle(device, 0);
  sample_holdings();
  counting_ = kind;
  holdings_grew_ = true;
  for (Device& device : devices_) look_for_peak(device, {});
}

void Ledger::begin_backward(int number) {
  newest_pass_ = number;
  backward_began_ = ++time_;
  if (counting_ == kSteps) sample(activations_, kActivations);
}

void Ledger::end_step(std::int64_t index) {
  left_model_ = ++time_;
  for (Device& device : devices_) {
    Trend& trend = device.trend;
    drop_freed(device);
    const Bytes now = device.total() - device.of_unknown_age;
    if (trend.ends++ == 0) {
      trend.first_step = index;
      trend.first_time = time_;
      trend.first = trend.last = trend.highest = now;
    }
    trend.highs += now > trend.highest;
    trend.falls += now < trend.last;
    trend.highest = std::max(trend.highest, now);
    trend.last = now;
    trend.last_step = index;
    trend.last_time = time_;
  }
  for (Owner& owner : owners_) {
    owner.after_last_step = sum_of(owner.live) - owner.live[kBefore];
    if (device_of(owner.device).trend.ends == 1) owner.after_first_step = owner.after_last_step;
  }
}

Summary Ledger::summary() {
  for (Device& device : devices_) settle(device, 0);
  sample_holdings();
  for (Owner& owner : owners_) save(device_of(owner.device), owner);
  return {{devices_.begin(), devices_.end()},
          {owners_.begin(), owners_.end()},
          activations_,
          gradients_,
          optimizer_};
}

Ledger::Device& Ledger::device_of(DeviceId id) {
  return last_device_ && last_device_->id == id ? *last_device_ : find_device(id);
}

Ledger::Device& Ledger::find_device(DeviceId id) {
  const auto found = std::ranges::find(devices_, id, &Device::id);
  last_device_ = found != devices_.end() ? &*found : &devices_.emplace_back(id, pool_, &recycled_);
  return *last_device_;
}

Owner& Ledger::owner_of(Device& device, std::optional<Holder> holder, const Origin& origin) {
  const std::uint64_t key = holder ? std::uint64_t{1} << 63 | *holder : key_of(origin);
  if (const auto* slot = device.owners.find(key)) [[likely]]
    return *slot->value;
  Owner& owner =
      owners_.emplace_back(Owner{device.id, holder, origin.scope, origin.phase, origin.is_skipped});
  owner.key = key;
  return *(device.owners.add(key).first = &owner);
}

Owner& Ledger::allocating_owner(Device& device, const Origin& origin) {
  const std::uint64_t key = key_of(origin);
  Owner* last = device.last_to_allocate;
  if (last && last->key == key) return *last;
  Owner* owner = last ? last->next_to_allocate : nullptr;
  if (!owner || owner->key != key) owner = &owner_of(device, std::nullopt, origin);
  if (last) last->next_to_allocate = owner;
  prefetch(owner->next_to_allocate);
  return *(device.last_to_allocate = owner);
}

void Ledger::release(Device& device, const Block& block) {
  add(device, block.rest, -1, kOnlyNow);
  if (block.is_of_unknown_age) device.of_unknown_age -= block.rest.size;
  if (block.held) release_held(device, block.held);
}

void Ledger::release_held(Device& device, HeldPart* part) {
  while (part) {
    add(device, *part, -1, kOnlyNow);
    turnover_.second += part->use != kGradients;
    allocator().delete_object(std::exchange(part, part->next));
  }
}

void Ledger::forget(Device& device, Address address) {
  if (auto* const slot = device.blocks.find(address)) {
    release(device, slot->value);
    device.blocks.erase(*slot);
  }
}

void Ledger::save(const Device& device, Owner& owner) {
  for (int kind = 0; kind < kMarkKinds; ++kind) {
    if (device.marks[kind].time > owner.saved_until) owner.saved[kind] = owner.live;
  }
  owner.saved_until = device.last_mark;
}

// Adds or subtracts a part in its owner's live bytes, and in those saved at any mark after `since`.
void Ledger::add(Device& device, const Part& part, Bytes sign, std::uint64_t since) {
  Owner& owner = *part.owner;
  const Bytes change = sign * part.size;
  if (owner.saved_until != device.last_mark) save(device, owner);
  device.known += change;
  owner.live[part.use] += change;
  if (device.last_mark <= since) return;
  for (int kind = 0; kind < kMarkKinds; ++kind) {
    if (device.marks[kind].time > since) owner.saved[kind][part.use] += change;
  }
}

void Ledger::look_for_peak(Device& device, const Origin& origin) {
  if (!counting_) return;
  Mark& mark = device.marks[*counting_];
  if (device.reported) mark.reserved = std::max(mark.reserved, device.reported->reserved);
  const bool is_stepping = origin.phase == Phase::optimizer;
  if (device.total() <= mark.bytes && !(is_stepping && device.total() > device.optimizer_peak)) {
    return;
  }
  if (!device.unreported.empty()) drop_freed(device);
  const Bytes total = device.total();
  if (total > mark.bytes) mark = {device.last_mark = ++time_, total, mark.reserved, origin};
  if (is_stepping && total > device.optimizer_peak) {
    device.optimizer_peak = total;
    device.optimizer_peak_time = ++time_;
  }
}

// Checks for a peak after an op, which is known to have ended when an event comes from outside it.
void Ledger::settle(Device& device, std::uint64_t op) {
  if (device.unsettled.op == 0 || device.unsettled.op == op) return;
  look_for_peak(device, device.unsettled);
  device.unsettled = {};
}

void Ledger::sample(LargestSamples& samples, Use use) {
  scratch_.clear();
  for (const Owner& owner : owners_) {
    scratch_.push_back(owner.phase == Phase::forward && !owner.is_skipped ? owner.live[use] : 0);
  }
  samples.add(scratch_);
}

// Samples the gradients and the optimizer state, which are largest just before some are freed.
void Ledger::sample_holdings() {
  if (!holdings_grew_ || counting_ != kSteps) return;
  holdings_grew_ = false;
  sample(gradients_, kGradients);
  sample(optimizer_, kOptimizer);
}

}  // namespace flopsx::memory

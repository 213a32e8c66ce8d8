#include "recording/memory/ledger.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace flopsx::memory {
namespace {

constexpr std::uint64_t kOnlyNow = std::numeric_limits<std::uint64_t>::max();

Bytes sum_of(const ByUse& bytes) { return std::reduce(bytes.begin(), bytes.end()); }

}  // namespace

void Ledger::allocated(DeviceId id, Address address, Bytes size, const Origin& origin,
                       const Reported* reported) {
  Device& device = device_of(id);
  settle(device, origin.op);
  const Part whole{&owner_of(device, std::nullopt, origin), 0, size, origin.use};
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
  const Bytes reserved = device.reported ? device.reported->reserved : 0;
  device.marks[kRefusal] = {device.last_mark = ++time_, device.total(), reserved, origin};
  backward_began_ = time_;  // blocks that the exception frees while unwinding were not temporaries
}

Holder Ledger::hold(const Extent& extent, Holder holder, Use use) {
  Device& device = device_of(extent.device);
  auto* const known = device.blocks.find(extent.block);
  Block& block = known ? known->value : adopt(device, extent);
  if (!extent.is_free_reported) device.unreported[extent.block] = true;
  if (const auto first = holder_of(extent)) return *first;
  // A tensor that fills its storage also gets the padding that the allocator added.
  const Bytes size =
      extent.size < extent.block_size ? std::min(extent.size, block.rest.size) : block.rest.size;
  const Part part{&owner_of(device, holder, {}), extent.offset, size, use};
  block.held = allocator().new_object<HeldPart>(HeldPart{part, block.held});
  add(device, {block.rest.owner, 0, size, block.rest.use}, -1, block.born);
  block.rest.size -= size;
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

// Adds a block whose allocation was not seen. It predates tracking, so it was alive at the peaks
// too.
Ledger::Block& Ledger::adopt(Device& device, const Extent& extent) {
  const Part whole{&owner_of(device, std::nullopt, {}), 0, extent.block_size, kBefore};
  Block& block = device.blocks.add(extent.block).first = {whole, resumed_};
  add(device, whole, 1, resumed_);
  if (!device.reported) {
    for (Mark& mark : device.marks) mark.bytes += mark.time > resumed_ ? whole.size : 0;
    device.optimizer_peak += device.optimizer_peak ? whole.size : 0;
    Trend& trend = device.trend;
    for (Bytes* bytes : {&trend.first, &trend.last, &trend.highest}) *bytes += whole.size;
  }
  return block;
}

void Ledger::drop_unheld() {
  for (Device& device : devices_) {
    std::erase_if(device.unreported, [&](const auto& entry) {
      if (!entry.second) forget(device, entry.first);
      return !entry.second;
    });
    for (auto& [address, was_held] : device.unreported) was_held = false;
  }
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
    const Bytes now = device.total();
    if (trend.ends++ == 0) {
      trend.first_step = index;
      trend.first = trend.last = trend.highest = now;
    }
    trend.highs += now > trend.highest;
    trend.falls += now < trend.last;
    trend.highest = std::max(trend.highest, now);
    trend.last = now;
    trend.last_step = index;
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
  const std::uint64_t place =
      std::uint64_t{origin.scope} << 2 | static_cast<unsigned>(origin.phase);
  const std::uint64_t key = holder ? std::uint64_t{1} << 63 | *holder : place + 1;
  if (const auto* slot = device.owners.find(key)) [[likely]]
    return *slot->value;
  Owner& owner = owners_.emplace_back(Owner{device.id, holder, origin.scope, origin.phase});
  return *(device.owners.add(key).first = &owner);
}

void Ledger::release(Device& device, const Block& block) {
  add(device, block.rest, -1, kOnlyNow);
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
  const Bytes total = device.total();
  if (total > mark.bytes) mark = {device.last_mark = ++time_, total, mark.reserved, origin};
  if (origin.phase == Phase::optimizer) {
    device.optimizer_peak = std::max(device.optimizer_peak, total);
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
    scratch_.push_back(owner.phase == Phase::forward ? owner.live[use] : 0);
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

#include "device/kernels/kernel_ledger.h"

#include <algorithm>

namespace flopsx {

KernelLedger::Launch& KernelLedger::launch_for(std::uint32_t correlation) {
  if (const auto older = older_launches_.find(correlation); older != older_launches_.end()) {
    return older->second;
  }
  if (launches_.size() == kLaunches && !launches_.contains(correlation)) {
    older_launches_.swap(launches_);
    launches_.clear();
  }
  return launches_[correlation];
}

const KernelLedger::Launch* KernelLedger::find_launch(std::uint32_t correlation) const {
  for (const auto* known : {&launches_, &older_launches_}) {
    if (const auto found = known->find(correlation); found != known->end()) return &found->second;
  }
  return nullptr;
}

void KernelLedger::on_link(std::uint32_t correlation, std::uint64_t tag) {
  launch_for(correlation).tag = tag;
}

void KernelLedger::on_launch(std::uint32_t correlation, std::uint64_t returned) {
  // The runtime's call and the driver's call within it share an id.
  std::optional<std::uint64_t>& known = launch_for(correlation).returned;
  known = std::max(known.value_or(0), returned);
}

void KernelLedger::on_work(const DeviceWork& work, const char* name) {
  records.add(1);
  graph_records.add(work.node != 0);
  if (work.start == 0 || work.end < work.start) return invalid.add(1);
  if (waiting_.size() == kWaiting) {
    try_to_charge(waiting_.front(), true);
    waiting_.pop_front();
  }
  waiting_.push_back({work, kernel_name(name)});
}

void KernelLedger::on_buffer_read(std::uint64_t dropped) {
  lost.add(dropped);
  std::erase_if(waiting_, [&](const Work& work) { return try_to_charge(work, false); });
}

std::uint64_t KernelLedger::settle(bool final) {
  std::erase_if(waiting_, [&](const Work& work) { return try_to_charge(work, final); });
  for (auto& [device, occupancy] : devices_) occupancy.settle();
  return waiting_.size();
}

// Returns false if the work has to wait for another record, or for its op to end.
bool KernelLedger::try_to_charge(const Work& work, bool final) {
  const Launch* launch = find_launch(work.record.correlation);
  // A launch's tag record precedes the record of its call, but their buffers may arrive in either
  // order.
  if (!launch || !launch->tag || !launch->returned) {
    if (!final) return false;
    if (!launch) return lost.add(1), true;
  }
  Occupancy::Stretch stretch{work.record.start, work.record.end, launch->returned.value_or(0)};
  stretch.period = period_;
  if (!launch->tag) {  // from a thread that was in no scope
    stretch.launched = 0;
    return charge(work, {}, nullptr, stretch), true;
  }

  const Tag tag = Tag::unpack(*launch->tag);
  if (tag.source != source_) return true;
  stretch.period = period_ = tag.period;
  if (tag.kind == Tag::Kind::unobserved) return devices_[work.record.device].add(stretch), true;
  if (tag.kind == Tag::Kind::place) {
    return charge(work, unpack_place(tag.value, nullptr), nullptr, stretch), true;
  }

  const Tickets* tickets = tickets_.find({tag.value >> 32, 0});
  const auto ticket = tickets ? tickets->find(static_cast<std::uint32_t>(tag.value)) : std::nullopt;
  if (!ticket) return lost.add(1), true;
  if (ticket->is_open && !final) return false;
  // The lower half of a node's id is its number in the order of capture.
  const std::size_t node = work.record.node & 0xFFFFFFFF;
  const bool is_known = ticket->nodes && work.record.node != 0 && node < ticket->nodes->size();
  charge(work, is_known ? (*ticket->nodes)[node] : ticket->launcher, ticket->idle_account, stretch);
  return true;
}

void KernelLedger::charge(const Work& work, const Launcher& launcher, Row* idle_account,
                          Occupancy::Stretch stretch) {
  const std::uint64_t nanoseconds = stretch.end - stretch.start;
  Row& account = table_.row({launcher.scope, launcher.phase});
  stretch.communicates = launcher.communicates || work.name.communicates;
  (launcher.communicates ? stretch.collective : stretch.row) = launcher.row;
  if (!stretch.row && counts_ops_) {
    const bool computes = work.name.computes && !stretch.communicates;
    stretch.row = &table_.row({launcher.scope, launcher.phase, work.name.id,
                               computes ? Accuracy::uncounted : Accuracy::exact, kNoDtype,
                               status_.device_type()});
    stretch.row->calls.add(1);
  }
  if (!stretch.row) stretch.row = &account;
  stretch.row->kernel_nanoseconds.add(nanoseconds);
  if (stretch.collective) stretch.collective->kernel_nanoseconds.add(nanoseconds);
  if (journal) {
    journal->add({stretch.launched ? stretch.launched : stretch.start, stretch.start, nanoseconds,
                  stretch.collective ? stretch.collective : stretch.row, work.record.stream,
                  static_cast<std::int32_t>(work.record.device), work.name.id});
  }
  stretch.idle_account = idle_account ? idle_account : &account;
  devices_[work.record.device].add(stretch);
}

}  // namespace flopsx

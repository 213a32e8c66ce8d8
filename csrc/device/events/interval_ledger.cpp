#include "device/events/interval_ledger.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace flopsx {
namespace {

// An event itself keeps a busy stream for a few microseconds, and on an idle stream its latency
// varies by more. So less work than this shows no kernel.
constexpr double kLeastBusySeconds = 5e-6, kLeastIdleSeconds = 10e-6;

// Code that has launched a kernel directly is checked this many more times before it is trusted.
constexpr std::uint32_t kChecks = 256;

std::uint64_t in_nanoseconds(double seconds) {
  return static_cast<std::uint64_t>(std::llround(seconds * 1e9));
}

}  // namespace

bool IntervalLedger::charge(const Mark& previous, const Mark& mark) {
  lead_ = std::max(lead_, previous.least_lead);
  const double on_host = seconds(previous.recorded, mark.recorded);
  const double longest = mark.event ? std::max(0.0, mark.seconds - waited_) : on_host;
  const double waiting = std::clamp(on_host - lead_, 0.0, longest);
  const double launching = std::min(waiting, seconds(mark.began, mark.recorded));
  const double working = mark.event ? longest - waiting : 0;
  const double gained = mark.event ? longest : waiting;
  lead_ = std::max(0.0, lead_ + gained - on_host * (1 + kDriftAllowance));
  waited_ = mark.event ? 0 : waited_ + waiting;

  if (mark.interval == Interval::unknown) return waiting > 0;
  add_wait(mark.idle_account, waiting - launching);
  if (!mark.row) return waiting > 0;
  add_wait(mark.row, launching);
  if (mark.interval == Interval::code || mark.interval == Interval::code_or_wait) {
    // After a brief op, the work may be that op's.
    if (previous.event && charge_code(mark, working, waiting > 0))
      add_work(mark, working, launching);
  } else if (mark.interval == Interval::collective && !state_.computes()) {
    mark.row->device_nanoseconds.add(0);
  } else {
    charge_op(mark, working, launching);
  }
  return waiting > 0;
}

void IntervalLedger::charge_op(const Mark& mark, double working, double launching) {
  add_work(mark, working, launching);
  if (!mark.event || mark.bytes == 0) return;
  Row& row = *mark.row;
  const std::uint64_t known = row.brief_bytes.load(std::memory_order_relaxed);
  if (working < kLeastIdleSeconds && launching > 0) {
    row.brief_bytes.store(std::max(known, mark.bytes), std::memory_order_relaxed);
    row.brief_calls.fetch_add(1, std::memory_order_relaxed);
  } else if (working >= kLeastIdleSeconds && mark.bytes <= known) {
    row.brief_bytes.store(0, std::memory_order_relaxed);
    row.brief_calls.store(0, std::memory_order_relaxed);
  }
}

// Returns whether the code is known to have launched a kernel.
bool IntervalLedger::charge_code(const Mark& mark, double working, bool has_waited) {
  std::atomic<std::uint32_t>& checks = mark.row->launch_checks;
  if (working < (has_waited ? kLeastIdleSeconds : kLeastBusySeconds)) {
    if (const std::uint32_t left = checks.load(std::memory_order_relaxed)) {
      checks.store(left - 1, std::memory_order_relaxed);
    }
    return false;
  }
  DeviceStatus& status = settings_.status;
  const bool is_known = mark.interval == Interval::code;
  (is_known ? status.direct_nanoseconds : status.unowned_nanoseconds).add(in_nanoseconds(working));
  if (is_known) checks.store(kChecks, std::memory_order_relaxed);
  return is_known;
}

void IntervalLedger::add_work(const Mark& mark, double working, double launching) {
  const std::uint64_t nanoseconds = in_nanoseconds(working);
  mark.row->device_nanoseconds.add(nanoseconds);
  mark.row->launch_nanoseconds.add(in_nanoseconds(launching));
  if (settings_.as_kernel_time) mark.row->kernel_nanoseconds.add(nanoseconds);
  if (!settings_.journal || !mark.event) return;
  // Events have no absolute time, so the work is taken to end one lead after its event was
  // recorded.
  const auto ticks = [&](double seconds) {
    return static_cast<Tick>(seconds / settings_.seconds_per_tick);
  };
  const Tick end = mark.recorded + ticks(lead_);
  const Tick start = std::max(listed_until_, clock::between(ticks(working), end));
  listed_until_ = start + ticks(working);
  settings_.journal->add(
      {mark.recorded, start, nanoseconds, mark.row, stream_.id, stream_.device.index});
}

void IntervalLedger::add_wait(Row* row, double seconds) const {
  if (row && seconds > 0 && state_.computes()) row->wait_nanoseconds.add(in_nanoseconds(seconds));
}

}  // namespace flopsx

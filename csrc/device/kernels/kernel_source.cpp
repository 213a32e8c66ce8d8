#include "device/kernels/kernel_source.h"

namespace flopsx {
namespace {

// The id is never zero, so that no tag is zero.
std::uint32_t next_source_id() {
  static std::atomic<std::uint32_t> count{0};
  return count++ % 0xFFF + 1;
}

}  // namespace

KernelSource::KernelSource(EventDevice& device, DeviceStatus& status, const EventLimits& limits,
                           Table& table, bool counts_ops)
    : device_(device),
      status_(status),
      id_(next_source_id()),
      events_(device, status, limits),
      ledger_(table, status, counts_ops, id_) {}

ThreadTimer& KernelSource::timer_for(std::uint32_t thread_index) {
  if (has_fallen_back_) return events_.timer_for(thread_index);
  return timers_.at({thread_index, 0}, *this, thread_index);
}

void KernelSource::set_active(bool active) {
  if (has_fallen_back_ || active == active_) return;
  if (!active) {
    active_ = false;
    // Turning the records of calls off and on again would silence the graphs that were captured.
    return cupti_.stop(ledger_, /*keeps_calls=*/has_seen_capture_);
  }
  if (const std::string problem = cupti_.start(ledger_); !problem.empty())
    return fall_back(problem);
  ++period_;
  starter_ = std::this_thread::get_id();
  active_ = has_started_ = true;
}

void KernelSource::stop() {
  if (has_fallen_back_) return;
  active_ = false;
  cupti_.stop(ledger_, /*keeps_calls=*/false);
}

void KernelSource::give_way(const std::string& reason) {
  if (has_fallen_back_) return;
  stop();
  cupti_.flush(ledger_, /*forced=*/true);
  fall_back(reason);
}

void KernelSource::fall_back(const std::string& reason) {
  // `kernel_seconds` has to cover all the work that is counted, or rates would be too high.
  if (has_started_) events_.stand_in_for_kernels();
  reason_ = reason;
  has_fallen_back_ = true;
}

void KernelSource::list_work_in(WorkJournals& journals) {
  events_.list_work_in(journals);
  ledger_.journal = &journals.at({~std::uint64_t{0}, 0});
}

void KernelSource::note_stream(const StreamId& stream) {
  streams_.at({stream.device.pack(), static_cast<std::uint64_t>(stream.id)}, stream);
}

void KernelSource::for_each_stream(const std::function<void(const StreamId&)>& visit) {
  events_.for_each_stream(visit);
  streams_.for_each([&](const MapKey&, const StreamId& stream) { visit(stream); });
}

std::uint64_t KernelSource::drain() {
  std::uint64_t unread = events_.drain();
  if (!has_started_) return unread;
  if (!has_fallen_back_) {
    // While records are on, buffers with unfinished work stay with CUPTI until the next drain.
    cupti_.flush(ledger_, /*forced=*/!active_);
    if (active_) unread += cupti_.lent_buffers();
    ++period_;
  }
  const bool final = !active_ || cupti_.lent_buffers() == 0;
  cupti_.between_buffers([&] { unread += ledger_.settle(final); });
  return unread + ledger_.lost.load() + ledger_.invalid.load();
}

SourceStatus KernelSource::status() const {
  return {has_started_,        has_fallen_back_ ? reason_ : "", ledger_.records.load(),
          ledger_.lost.load(), ledger_.invalid.load(),          ledger_.graph_records.load()};
}

}  // namespace flopsx

#include "device/kernels/occupancy.h"

#include <algorithm>

namespace flopsx {
namespace {

constexpr std::uint64_t kLongestLaunchNanoseconds = 1'000'000;

void add_busy(const Occupancy::Stretch& stretch, std::uint64_t from, std::uint64_t until) {
  const std::uint64_t nanoseconds = until > from ? until - from : 0;
  if (stretch.row) stretch.row->busy_nanoseconds.add(nanoseconds);
  if (stretch.collective) stretch.collective->busy_nanoseconds.add(nanoseconds);
}

}  // namespace

void Occupancy::add(const Stretch& stretch) {
  waiting_.push(stretch);
  if (waiting_.size() <= kWindow) return;
  sweep(waiting_.top());
  waiting_.pop();
}

void Occupancy::settle() {
  for (; !waiting_.empty(); waiting_.pop()) sweep(waiting_.top());
  advance(busy_until_);
}

void Occupancy::sweep(const Stretch& stretch) {
  // If the work was launched before the device went idle, the host did not cause the gap.
  const bool waited_for_host = stretch.start > busy_until_ && stretch.launched > busy_until_;
  if (waited_for_host && stretch.period == period_ && stretch.idle_account) {
    // Work that starts long after its launch was held up by something else, such as an event.
    const bool is_prompt = stretch.start <= stretch.launched + kLongestLaunchNanoseconds;
    const std::uint64_t until = is_prompt ? stretch.start : stretch.launched;
    stretch.idle_account->wait_nanoseconds.add(until - busy_until_);
  }
  period_ = stretch.period;
  advance(stretch.start);
  busy_until_ = std::max(busy_until_, stretch.end);
  if (stretch.communicates) return communicating_.push_back(stretch);
  add_busy(stretch, std::max(swept_, computing_until_), stretch.end);
  computing_until_ = std::max(computing_until_, stretch.end);
}

void Occupancy::advance(std::uint64_t time) {
  std::uint64_t from = std::max(swept_, computing_until_);
  for (const Stretch& stretch : communicating_) {
    const std::uint64_t until = std::min(stretch.end, time);
    add_busy(stretch, from, until);
    from = std::max(from, until);
  }
  std::erase_if(communicating_, [&](const Stretch& stretch) { return stretch.end <= time; });
  swept_ = std::max(swept_, time);
}

}  // namespace flopsx

#include "recording/timeline/timeline.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <utility>

namespace flopsx {
namespace {

std::uint64_t on_clock_of(const StreamWork& work, Instant moment) {
  return work.kernel == kNoOp ? moment.host : moment.device;
}

double difference(std::uint64_t later, std::uint64_t earlier) {
  return static_cast<double>(static_cast<std::int64_t>(later - earlier));
}

}  // namespace

void TracedStep::start_over(Instant now) {
  start = end = now;
  seconds = dropped = 0;
  on_host.clear();
  on_streams.clear();
}

void TracedStep::absorb(const TracedStep& later) {
  add(later.on_host.data(), later.on_host.data() + later.on_host.size());
  for (const StreamWork& work : later.on_streams) add(work);
  dropped += later.dropped;
  end = later.end;
}

void TracedStep::add(const HostWork* first, const HostWork* last) {
  const std::size_t given = last - first, taken = std::min(given, kMostWork - on_host.size());
  on_host.insert(on_host.end(), first, first + taken);
  dropped += given - taken;
}

void TracedStep::add(const StreamWork& work) {
  on_streams.size() < kMostWork ? on_streams.push_back(work) : void(++dropped);
}

bool TracedStep::began_before(const StreamWork& work) const {
  return on_clock_of(work, start) <= work.launched;
}

bool TracedStep::has_launched(const StreamWork& work) const {
  return began_before(work) && work.launched < on_clock_of(work, end);
}

double TracedStep::offset_of(const StreamWork& work, double seconds_per_tick) const {
  if (work.kernel == kNoOp) return difference(work.start, start.host) * seconds_per_tick;
  // Measured from the step's end, since CUPTI's clock cannot be read before a step is observed.
  return difference(end.host, start.host) * seconds_per_tick +
         difference(work.start, end.device) / 1e9;
}

double TracedStep::longest_seconds(double seconds_per_tick) const {
  double first = std::numeric_limits<double>::max(), last = -first;
  for (const StreamWork& work : on_streams) {
    const double offset = offset_of(work, seconds_per_tick);
    first = std::min(first, offset);
    last = std::max(last, offset + static_cast<double>(work.nanoseconds) / 1e9);
  }
  return on_streams.empty() ? seconds : std::max(seconds, last - first);
}

std::size_t TracedStep::bytes() const {
  return on_host.capacity() * sizeof(HostWork) + on_streams.capacity() * sizeof(StreamWork);
}

Timeline::Timeline(std::size_t last, std::size_t slowest)
    : last_(last), ring_(last + kLateSteps), slowest_(slowest) {}

ThreadTrace& Timeline::trace_for(std::uint32_t thread_index) {
  ThreadTrace& trace = traces_.at({thread_index, 0});
  trace.thread = syscall(SYS_gettid);
  return trace;
}

void Timeline::collect() {
  traces_.for_each([&](const MapKey&, ThreadTrace& trace) {
    open_.dropped += trace.journal.drain([&](auto first, auto last) { open_.add(first, last); });
  });
  collect_streams();
}

void Timeline::collect_streams() {
  stream_journals.for_each([&](const MapKey&, WorkJournal& journal) {
    open_.dropped += journal.drain([&](auto first, auto last) {
      std::for_each(first, last, [&](const StreamWork& work) { place(work); });
    });
  });
}

void Timeline::place(const StreamWork& work) {
  if (open_.began_before(work)) return open_.add(work);
  if (marked_.has_launched(work)) return marked_.add(work);
  for (std::size_t age = 0; age < count_; ++age) {
    TracedStep& step = recent(age);
    if (!step.began_before(work)) continue;
    ring_bytes_ -= step.bytes();
    if (step.has_launched(work)) step.add(work);
    ring_bytes_ += step.bytes();
    return;
  }
  for (TracedStep& step : slowest_) {
    if (step.has_launched(work)) return step.add(work);
  }
}

void Timeline::leave_out(Instant now) {
  traces_.for_each([](const MapKey&, ThreadTrace& trace) { trace.journal.drain([](auto...) {}); });
  if (open_.on_host.empty() && marked_.on_host.empty()) restart(now);
}

void Timeline::restart(Instant now) {
  collect();
  marked_.start_over(now);
  open_.start_over(now);
}

void Timeline::mark(Instant now) {
  collect();
  open_.end = now;
  if (marked_.start.host == open_.start.host) {
    std::swap(marked_, open_);
  } else {
    marked_.absorb(open_);
  }
  open_.start_over(now);
}

void Timeline::keep(std::int64_t index, double seconds) {
  const bool is_new = count_ == 0 || recent(0).index != index;
  if (is_new) {
    if (count_ == ring_.size()) discard_oldest();
    newest_ = (newest_ + 1) % ring_.size();
    ++count_;
  }
  TracedStep& step = recent(0);
  ring_bytes_ -= step.bytes();
  is_new ? std::swap(step, marked_) : step.absorb(marked_);
  ring_bytes_ += step.bytes();
  step.index = index;
  step.seconds += seconds;
  skip();

  while (ring_bytes_ > kMostBytes && count_ > 1) {
    has_cut_steps_ |= count_ <= last_;
    TracedStep& oldest = recent(count_ - 1);
    discard_oldest();
    ring_bytes_ -= std::exchange(oldest, {}).bytes();
  }
}

void Timeline::discard_oldest() {
  TracedStep& step = recent(--count_);
  step.seconds = step.longest_seconds(seconds_per_tick_);
  const auto fastest = std::ranges::min_element(slowest_, {}, &TracedStep::seconds);
  if (fastest == slowest_.end() || step.seconds <= fastest->seconds) return;
  ring_bytes_ += fastest->bytes() - step.bytes();
  std::swap(*fastest, step);
}

TracedStep Timeline::open_step(Instant now) const {
  TracedStep step = marked_;
  step.absorb(open_);
  step.end = now;
  return step;
}

std::vector<Timeline::Kept> Timeline::kept(const TracedStep* open) const {
  std::vector<Kept> steps;
  for (const TracedStep& step : slowest_) {
    if (step.seconds > 0) steps.push_back({&step, false});
  }
  std::ranges::sort(steps, {}, [](const Kept& each) { return each.step->index; });
  const std::size_t retired = steps.size();
  for (std::size_t age = count_; age-- > 0;) {
    steps.push_back({&ring_[(newest_ + ring_.size() - age) % ring_.size()], false});
  }
  if (open) steps.push_back({open, false});

  std::vector<std::pair<double, Kept*>> ranked;
  for (Kept& each : steps)
    ranked.emplace_back(-each.step->longest_seconds(seconds_per_tick_), &each);
  std::ranges::sort(ranked);
  ranked.resize(std::min(ranked.size(), slowest_.size()));
  for (const auto& [seconds, each] : ranked) each->is_slowest = true;

  const auto last = steps.end() - std::min(last_, steps.size() - retired);
  steps.erase(std::remove_if(steps.begin(), last, [](auto& each) { return !each.is_slowest; }),
              last);
  return steps;
}

}  // namespace flopsx

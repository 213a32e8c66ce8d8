#include "python/lines/sampler.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <random>

#include "torch/thread/state.h"

namespace flopsx {
namespace {

// A short profile is sampled more often, until it has about so many samples.
constexpr double kShortestPeriod = 0.004, kLongestPeriod = 0.025, kEarlySamples = 20;

}  // namespace

Sampler::Sampler(std::shared_ptr<Recording> given, SourceLines::Folders folders)
    : recording(std::move(given)), source(std::make_shared<SourceLines>(std::move(folders))) {
  recording->lines = std::make_unique<LineLog>(
      [source = source] { return source->find(FrameReader::this_thread(), true); });
}

void Sampler::start() {
  if (worker_) return;
  auto worker = std::make_unique<Worker>();
  worker->process = getpid();
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);  // the thread inherits this mask
  try {
    worker->thread = std::thread([this, &own = *worker] { run(own); });
    worker_ = std::move(worker);
  } catch (const std::system_error&) {
    // A process that can start no more threads still gets its reads and its ops' lines.
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void Sampler::stop() {
  if (!worker_) return;
  // A forked child has no such thread, and its locks may be held for good.
  if (worker_->process != getpid()) return void(worker_.release());
  {
    const std::lock_guard lock(worker_->mutex);
    worker_->is_stopping = true;
  }
  worker_->wake.notify_one();
  worker_->thread.join();
  worker_.reset();
}

void Sampler::follow() {
  const ThreadState& state = ThreadState::current();
  python_thread_ = FrameReader::this_thread();
  thread_ = state.recording() == recording.get() ? state.thread_recording : nullptr;
}

void Sampler::run(Worker& worker) {
  using Seconds = std::chrono::duration<double>;
  std::minstd_rand random;
  // Even periods could fall in step with the program's loop.
  std::uniform_real_distribution jitter(0.5, 1.5);
  std::unique_lock lock(worker.mutex);
  for (auto last = std::chrono::steady_clock::now();;) {
    const double period =
        std::clamp(sampled_seconds_ / kEarlySamples, kShortestPeriod, kLongestPeriod);
    const Seconds wait(period * jitter(random));
    if (worker.wake.wait_for(lock, wait, [&] { return worker.is_stopping; })) return;
    const auto now = std::chrono::steady_clock::now();
    if (recording->lines->is_running()) sample(Seconds(now - last).count());
    last = now;
  }
}

void Sampler::sample(double seconds) {
  sampled_seconds_ += seconds;
  const ThreadRecording* thread = thread_;
  if (!thread) return;
  const ScopeStack::Standing standing = thread->stack.standing();
  if (standing.is_muted) return;
  const bool is_in_op = standing.is_in_op || thread->running_op.load(std::memory_order_relaxed);
  const Caller caller = source->find(python_thread_, false);
  const bool counts = !is_in_op && !caller.is_in_library_work;
  recording->lines->add({caller.line, standing.scope}, {counts * seconds, seconds});
}

}  // namespace flopsx

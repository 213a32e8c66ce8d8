// A thread that looks at the stepping thread's line about 40 times a second. It takes no GIL and
// sends no signal, so the program never waits for it, and no line is favoured.
#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <memory>
#include <thread>

#include "python/lines/source_lines.h"
#include "recording/recording.h"

namespace flopsx {

class Sampler {
 public:
  Sampler(std::shared_ptr<Recording> recording, SourceLines::Folders folders);
  ~Sampler() { stop(); }

  void start();
  void stop();
  // From now on, sample the calling thread.
  void follow();

  const std::shared_ptr<Recording> recording;
  const std::shared_ptr<SourceLines> source;

 private:
  struct Worker {
    std::mutex mutex;
    std::condition_variable wake;
    bool is_stopping = false;
    std::thread thread;
    pid_t process;
  };

  void run(Worker& worker);
  void sample(double seconds);

  std::atomic<const void*> python_thread_{nullptr};
  std::atomic<const ThreadRecording*> thread_{nullptr};
  double sampled_seconds_ = 0;
  std::unique_ptr<Worker> worker_;
};

}  // namespace flopsx

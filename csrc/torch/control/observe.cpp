#include "torch/control/observe.h"

#include "torch/backward/engine.h"
#include "torch/backward/origins.h"
#include "torch/taps/bypass.h"
#include "torch/taps/operands/packed_weights.h"
#include "torch/thread/state.h"

namespace flopsx {

void observe(std::shared_ptr<Recording> recording, bool armed) {
  flush_thread();
  if (!recording) forget_packed_weights();
  armed = armed && recording;
  if (armed && !is_armed()) note_start_of_observing();
  watch_engine(recording != nullptr);
  bypass_taps(!armed);
  Recording* previous = published_recording();
  if (previous && previous != recording.get()) previous->source().stop();
  if (recording) recording->source().set_active(armed);
  publish_recording(std::move(recording), armed);
  if (ThreadRecording* own = ThreadState::current().thread_recording) {
    own->stack.expect_device_work(clock::now());
  }
}

}  // namespace flopsx

// Access to the CUPTI library that torch has loaded. flopsx does not take CUPTI's one subscriber
// slot, and sends the activity records to one reader at a time.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

namespace flopsx {

// A kernel, a copy or a fill. Times are nanoseconds, and zero where CUPTI has none.
struct DeviceWork {
  std::uint64_t start;
  std::uint64_t end;
  std::uint64_t node;  // the id of a CUDA graph's node, or zero outside a graph
  std::uint32_t device;
  std::uint32_t correlation;
  std::uint32_t stream;
};

// Receives CUPTI's records, one call at a time, on any thread. Records come late and in any order.
class RecordReader {
 public:
  virtual ~RecordReader() = default;

  virtual void on_link(std::uint32_t correlation, std::uint64_t tag) = 0;
  virtual void on_launch(std::uint32_t correlation, std::uint64_t returned) = 0;
  virtual void on_work(const DeviceWork& work, const char* name) = 0;
  virtual void on_buffer_read(std::uint64_t lost) = 0;
};

class Cupti {
 public:
  // Never destroyed, since CUPTI's own thread may outlive static destructors.
  static Cupti& instance();

  // Turns records on, and sends them to `reader`. Returns the reason for a failure, or "".
  std::string start(RecordReader& reader);
  // With `keeps_calls`, launches still get records, which the reader has no use for.
  void stop(const RecordReader& reader, bool keeps_calls);

  // Delivers the buffers whose work has finished, or all if `forced`. Never waits for the device.
  void flush(const RecordReader& reader, bool forced);
  void forget(const RecordReader& reader);

  // The buffers that CUPTI still holds. Another profiler would lose the records that go into them.
  std::size_t lent_buffers();
  void recall_buffers();

  // The current time on the records' clock. Valid only after start().
  std::uint64_t timestamp() const;

  // Launches of this thread carry the tag that was pushed last.
  void push(std::uint64_t tag) const;
  void pop() const;

  // Runs `function` while no record is being read.
  template <class Function>
  void between_buffers(Function function) {
    if (forked_) return;
    const std::lock_guard lock(reading_);
    function();
  }

 private:
  using Lend = void (*)(std::uint8_t**, std::size_t*, std::size_t*);
  using Take = void (*)(void*, std::uint32_t, std::uint8_t*, std::size_t, std::size_t);

  struct Functions {
    int (*version)(std::uint32_t*);
    int (*callback_name)(std::uint32_t, std::uint32_t, const char**);
    int (*register_callbacks)(Lend, Take);
    int (*enable)(std::uint32_t);
    int (*disable)(std::uint32_t);
    int (*enable_driver_call)(std::uint32_t, std::uint8_t);
    int (*enable_runtime_call)(std::uint32_t, std::uint8_t);
    int (*flush)(std::uint32_t);
    int (*next_record)(std::uint8_t*, std::size_t, std::uint8_t**);
    int (*dropped)(void*, std::uint32_t, std::size_t*);
    int (*timestamp)(std::uint64_t*);
    int (*push)(std::uint32_t, std::uint64_t);
    int (*pop)(std::uint32_t, std::uint64_t*);
  };

  std::string load();
  int trace_calls(bool on);
  void disable(bool keeps_calls);
  static void lend(std::uint8_t** buffer, std::size_t* size, std::size_t* most_records);
  static void take(void* context, std::uint32_t stream, std::uint8_t* buffer, std::size_t size,
                   std::size_t used);
  std::uint64_t read(std::uint8_t* buffer, std::size_t used);

  Functions call_{};
  std::vector<std::uint32_t> driver_calls_, runtime_calls_;  // those that launch work
  bool can_refuse_buffers_ = false;
  std::atomic<bool> forked_{false};

  std::mutex control_;
  bool enabled_ = false;
  bool traces_calls_ = false;

  std::mutex reading_;
  std::atomic<RecordReader*> reader_{nullptr};

  std::mutex lending_;
  std::vector<std::uint8_t*> lent_;
  std::vector<std::uint8_t*> spare_;
};

}  // namespace flopsx

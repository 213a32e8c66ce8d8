#include "torch/taps/operands/lengths.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <pthread.h>

#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "torch/device/guard_events.h"
#include "torch/taps/cost_rows.h"

namespace flopsx {
namespace {

// The limits are per device. A call that does not fit is counted by its upper bound.
constexpr std::size_t kMostWaitingCalls = 2048;
constexpr std::size_t kStagingWords = std::size_t{1} << 18;  // of 8 bytes

bool can_be_lengths(const at::Tensor& tensor) {
  return !tensor.key_set().has(c10::DispatchKey::Python) && !tensor.is_nested() &&
         tensor.layout() == at::kStrided && !tensor.is_meta() &&
         (tensor.dim() == 1 || (tensor.dim() == 2 && tensor.is_contiguous())) &&
         (tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong);
}

void widen(const at::Tensor& tensor, std::int64_t* values) {
  const auto from = [&](const auto* data) {
    const std::int64_t stride = tensor.dim() == 1 ? tensor.stride(0) : 1;
    for (std::int64_t at = 0; at < tensor.numel(); ++at) values[at] = data[at * stride];
  };
  tensor.scalar_type() == at::kInt ? from(tensor.const_data_ptr<std::int32_t>())
                                   : from(tensor.const_data_ptr<std::int64_t>());
}

// All that is needed to apply a rule after its call has returned.
class WaitingCall {
 public:
  WaitingCall(std::weak_ptr<Recording> recording, const Key& key, const cost::Rule& rule,
              const cost::Call& call, Count bytes, const cost::Lengths& on_host)
      : recording_(std::move(recording)), key_(key), rule_(rule), bytes_(bytes) {
    for (std::uint8_t index = 0; index < operands_.size(); ++index) {
      binding_[index] = index;
      operands_[index] = kept(call[index], sizes_[index]);
    }
    result_ = kept(call.result(), sizes_.back());
    for (std::size_t index = 0; index < values_.size(); ++index) {
      values_[index].assign(on_host[index].begin(), on_host[index].end());
    }
  }

  // Adds the call's cost to the table. Later calls of this method do nothing.
  void count(bool arrived) {
    const std::shared_ptr<Recording> recording = std::exchange(recording_, {}).lock();
    if (!recording) return;
    cost::Lengths lengths;
    for (std::size_t index = 0; arrived && index < lengths.size(); ++index) {
      if (staged[index].defined()) {
        values_[index].resize(staged[index].numel());
        widen(staged[index], values_[index].data());
      }
      lengths[index] = values_[index];
    }
    const cost::Call call{operands_,    {&result_, 1}, binding_,
                          rule_.factor, false,         arrived ? &lengths : nullptr};
    cost::Cost cost{.bytes = bytes_};
    if (!apply_rule(rule_, call, cost)) return;  // the rule has accepted these operands before
    if (cost.lacks_lengths) key_.accuracy = Accuracy::upper_bound;
    Table::Cursor cursor;
    add_cost(shaped_row(recording->table, cursor, key_, call, rule_.shaped), cost);
    if (cost.recomputed_macs) {
      add_recomputed(recording->table, cursor, key_, call, rule_.shaped, cost);
    }
  }

  LengthTensors::Tensors staged;
  std::size_t first_word = 0;
  Event event = nullptr;

 private:
  // A copy that outlives the call. Of a list of tensors, only the bytes are kept.
  cost::Operand kept(cost::Operand operand, std::vector<std::int64_t>& sizes) {
    if (operand.is_tensor()) {
      sizes.assign(operand.sizes().begin(), operand.sizes().end());
      operand.dims = sizes.data();
    } else if (!operand.list().empty() && operand.item(0).is_tensor()) {
      operand.rank = 0;
    } else if (operand.list().size() == 2 && pair_.empty()) {
      pair_.assign(operand.list().begin(), operand.list().end());
      operand.items = pair_.data();
    } else if (operand.rank != 0) {
      throw cost::Uncountable("a list or a string would not outlive the call");
    }
    return operand;
  }

  std::weak_ptr<Recording> recording_;
  Key key_;
  const cost::Rule& rule_;
  Count bytes_;
  cost::Binding binding_;
  std::array<cost::Operand, cost::kMostOperands> operands_;
  cost::Operand result_;
  std::vector<cost::Operand> pair_;  // the two sides of a window
  std::array<std::vector<std::int64_t>, cost::kMostOperands + 1> sizes_;
  std::array<std::vector<std::int64_t>, cost::kMostLengths> values_;
};

// One device's waiting calls, oldest first, and the ring of pinned memory that their lengths go to.
class WaitingQueue {
 public:
  explicit WaitingQueue(DeviceId device) : device_(device) {}

  bool admit(std::unique_ptr<WaitingCall> call, const LengthTensors::Tensors& tensors) {
    EventDevice& events = guard_events();
    const StreamId stream = events.current_stream(device_);
    if (events.is_capturing(stream)) return false;
    events.read_safely(device_, [&] {
      count_arrived();
      // Pinning memory, like reading an event, can break another thread's capture.
      if (!staging_.defined()) {
        staging_ = at::empty({kStagingWords}, at::dtype(at::kLong).pinned_memory(true));
      }
    });
    // Self-attention gives one tensor for its queries and its keys.
    const auto is_repeated = [&](std::size_t index) {
      return index != 0 && tensors[index].is_same(tensors[index - 1]);
    };
    std::size_t words = 0;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      if (tensors[index].defined() && !is_repeated(index)) words += words_of(tensors[index]);
    }
    const std::optional<std::size_t> start = room_for(words);
    if (!start) return false;

    call->first_word = next_word_ = *start;
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      if (!tensors[index].defined()) continue;
      call->staged[index] = is_repeated(index) ? call->staged[index - 1] : stage(tensors[index]);
    }
    events.record(call->event, stream);
    calls_.push_back(std::move(call));
    return true;
  }

  void count_all() {
    if (calls_.empty()) return;
    guard_events().read_safely(device_, [&] { count_arrived(); });
    // Calls that are left stay queued, because their copies into the staging buffer are unfinished.
    for (const auto& call : calls_) call->count(/*arrived=*/false);
  }

  // Counts all waiting calls without their lengths, after a device error.
  void give_up() {
    for (const auto& call : calls_) call->count(/*arrived=*/false);
    calls_.clear();
  }

 private:
  static std::size_t words_of(const at::Tensor& tensor) { return (tensor.nbytes() + 7) / 8; }

  std::optional<std::size_t> room_for(std::size_t words) const {
    if (!staging_.defined() || calls_.size() == kMostWaitingCalls) return std::nullopt;
    if (calls_.empty())
      return words <= kStagingWords ? std::optional<std::size_t>(0) : std::nullopt;
    const std::size_t oldest = calls_.front()->first_word;
    if (next_word_ > oldest && next_word_ + words <= kStagingWords) return next_word_;
    const std::size_t start = next_word_ > oldest ? 0 : next_word_;
    return start + words <= oldest ? std::optional(start) : std::nullopt;
  }

  at::Tensor stage(const at::Tensor& tensor) {
    const std::size_t words = words_of(tensor);
    const at::Tensor target = staging_.narrow(0, next_word_, words)
                                  .view(tensor.scalar_type())
                                  .narrow(0, 0, tensor.numel())
                                  .view(tensor.sizes());
    next_word_ += words;
    return target.copy_(tensor, /*non_blocking=*/true);
  }

  void count_arrived() {
    EventDevice& events = guard_events();
    for (; !calls_.empty(); calls_.pop_front()) {
      WaitingCall& call = *calls_.front();
      if (!events.is_ready(call.event, device_)) return;
      call.count(/*arrived=*/true);
      events.return_to_pool({&call.event, 1}, device_);
    }
  }

  const DeviceId device_;
  at::Tensor staging_;
  std::size_t next_word_ = 0;
  std::deque<std::unique_ptr<WaitingCall>> calls_;
};

struct WaitingQueues {
  std::mutex mutex;
  std::map<std::uint64_t, WaitingQueue> by_device;
  std::weak_ptr<Recording> failed;  // a recording that had a device error does not try again
};

// Never destroyed, and replaced in a forked child, which must not touch the device.
WaitingQueues* waiting = [] {
  pthread_atfork(nullptr, nullptr, [] { waiting = new WaitingQueues; });
  return new WaitingQueues;
}();

LengthTensors::Tensors lengths_among(c10::ArrayRef<c10::IValue> arguments, const Tap& tap) {
  LengthTensors::Tensors tensors;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const std::size_t position = tap.lengths[index];
    if (position < arguments.size() && arguments[position].isTensor()) {
      tensors[index] = arguments[position].toTensor();
    }
  }
  return tensors;
}

}  // namespace

LengthTensors::LengthTensors(const Tap& tap, c10::ArrayRef<c10::IValue> arguments, Arena& arena)
    : LengthTensors(lengths_among(arguments, tap), arena) {}

LengthTensors::LengthTensors(const Tensors& tensors, Arena& arena) {
  for (std::size_t index = 0; index < values_.size(); ++index) {
    const at::Tensor& tensor = tensors[index];
    if (!tensor.defined()) continue;
    if (!can_be_lengths(tensor)) {
      readable_ = false;
    } else if (tensor.is_cpu()) {
      std::int64_t* values = arena.take<std::int64_t>(tensor.numel());
      widen(tensor, values);
      values_[index] = {values, static_cast<std::size_t>(tensor.numel())};
    } else if (tensor.numel() != 0) {
      readable_ &= device_.value_or(tensor.device()) == tensor.device();
      device_ = tensor.device();
      on_device_[index] = tensor;
    }
  }
}

void LengthTensors::count_later(std::shared_ptr<Recording> recording, const Key& key,
                                const cost::Rule& rule, const cost::Call& call, Count bytes,
                                cost::Cost& cost) const {
  // On the meta device, only the shapes exist. On other devices a buffer may be partly filled, so
  // the cost from its shape is an upper bound.
  cost.upper_bound |= key.device != static_cast<std::uint8_t>(c10::kMeta);
  if (!readable_ || !device_) return;
  const DeviceId device{static_cast<std::uint8_t>(device_->type()), device_->index()};
  const c10::InferenceMode outside_autograd;
  const std::lock_guard lock(waiting->mutex);
  if (waiting->failed.lock() == recording) return;
  WaitingQueue& queue = waiting->by_device.try_emplace(device.pack(), device).first->second;
  try {
    auto later = std::make_unique<WaitingCall>(recording, key, rule, call, bytes, values_);
    if (queue.admit(std::move(later), on_device_)) cost = {};
  } catch (const std::exception&) {
    waiting->failed = recording;
    queue.give_up();
  }
}

void count_waiting_calls() {
  const std::lock_guard lock(waiting->mutex);
  for (auto& [device, queue] : waiting->by_device) {
    try {
      queue.count_all();
    } catch (const std::exception&) {
      queue.give_up();
    }
  }
}

}  // namespace flopsx

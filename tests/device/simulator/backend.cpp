// Makes the simulated runtime a torch device. Its tensors have shapes and no data, and its kernels
// only take time: as many milliseconds as a test has set for their op.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include <map>

#include "runtime.h"

namespace {

#ifdef STAND_IN
constexpr auto kType = c10::DeviceType::CUDA;
constexpr auto kKey = c10::DispatchKey::CUDA;
#else
constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr auto kKey = c10::DispatchKey::PrivateUse1;
#endif

void check(int error) { TORCH_CHECK(error == 0, "an illegal memory access, or error ", error); }

#ifndef STAND_IN
// Calls the runtime as torch's CUDA guard does. A stream's id is its handle.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static inline thread_local c10::StreamId streams[kDevices] = {};
  static Stream* handle(const c10::Stream& stream) {
    return reinterpret_cast<Stream*>(stream.id());
  }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  void setDevice(c10::Device device) const override { simSetDevice(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (sim_is_faulted() && device != getDevice() && sim_has_context(device.index())) {
      sim_violate("uncheckedSetDevice() would have thrown, and ended the process");
    }
    simSetDevice(device.index());
  }

  c10::Device getDevice() const override {
    int index = 0;
    simGetDevice(&index);
    return {kType, static_cast<c10::DeviceIndex>(index)};
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, streams[device.index()]);
  }

  c10::Stream getNewStream(c10::Device device, int) const override {
    const c10::DeviceGuard scope(device);
    Stream* stream = nullptr;
    check(simStreamCreateWithPriority(&stream, 0, 0));
    return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(stream));
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    streams[stream.device_index()] = stream.id();
    return previous;
  }

  void* getStreamNativeHandle(const c10::Stream stream) const override { return handle(stream); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index());
    const c10::DeviceGuard scope(stream.device());
    const unsigned flags = flag == c10::EventFlag::BACKEND_DEFAULT ? 0 : kDisableTiming;
    if (!*event) check(simEventCreateWithFlags(reinterpret_cast<Event**>(event), flags));
    check(simEventRecord(static_cast<Event*>(*event), handle(stream)));
  }

  void block(void* event, const c10::Stream& stream) const override {
    const c10::DeviceGuard scope(stream.device());
    check(simStreamWaitEvent(handle(stream), static_cast<Event*>(event), 0));
  }

  bool queryEvent(void* event) const override {
    const int error = simEventQuery(static_cast<Event*>(event));
    if (error != kNotReady) check(error);
    return error == 0;
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    float milliseconds = 0;
    check(simEventElapsedTime(&milliseconds, static_cast<Event*>(start), static_cast<Event*>(end)));
    return milliseconds;
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    if (event) simEventDestroy(static_cast<Event*>(event));
  }

  void synchronizeEvent(void* event) const override {
    check(simEventSynchronize(static_cast<Event*>(event)));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    check(simStreamSynchronize(handle(stream)));
  }
  void synchronizeDevice(c10::DeviceIndex) const override { check(simDeviceSynchronize()); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return sim_has_context(index); }
};
#endif

const c10::impl::DeviceGuardImplInterface& guard() { return *c10::impl::getDeviceGuardImpl(kType); }

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t) override { return {this, guard().getDevice()}; }
  void copy_data(void*, const void*, std::size_t) const override {}
} allocator;

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard scope(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, c10::DispatchKeySet(kKey),
                                           dtype.value_or(at::kFloat));
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat>) {
  return empty_strided(size, c10::contiguous_strides(size), dtype, {}, device, {});
}

std::map<std::string, double> durations;

void launch(c10::Device device, double milliseconds, const char* name, bool by_driver = false) {
  const c10::DeviceGuard scope(device);
  void* stream = guard().getStreamNativeHandle(guard().getStream(device));
  check(sim_launch(static_cast<Stream*>(stream), milliseconds, name, by_driver));
}

// For ops that write to an argument and return it. torch builds the others from these.
void run_kernel(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const at::Tensor output =
      torch::jit::last(*stack,
                       arguments.size())[arguments.back().is_out() ? arguments.size() - 1 : 0]
          .toTensor();
  const std::string& name = op.operator_name().name;
  const auto duration = durations.find(name);
  if (output.numel() != 0) {
    // A copy to the host runs on the device of its source.
    const c10::Device device =
        output.is_cpu() ? stack->end()[-2].toTensor().device() : output.device();
    launch(device, duration == durations.end() ? 0 : duration->second,
           name == "aten::copy_" ? "copy" : name.c_str());
  }
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(output);
}

[[maybe_unused]] void run_functional(const c10::OperatorHandle& op, c10::DispatchKeySet,
                                     c10::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, *stack);
}

std::vector<c10::Stream> streams;

Stream* handle_of(int stream) {
  return static_cast<Stream*>(guard().getStreamNativeHandle(streams.at(stream)));
}

}  // namespace

extern "C" {

void sim_register() {
#ifndef STAND_IN
  c10::impl::registerDeviceGuard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
#endif
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  for (const char* name : {"mm.out", "addmm.out", "add.out", "tanh.out", "tanh_backward.grad_input",
                           "sum.IntList_out", "fill_.Scalar", "copy_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_kernel>());
  }
#ifdef STAND_IN
  // A back end without kernels of its own gets generic ones, which call the ops above.
  for (const char* name :
       {"mm", "addmm", "add.Tensor", "add_.Tensor", "tanh", "tanh_backward", "sum.dim_IntList"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_functional>());
  }
#endif
}

void sim_set_duration(const char* op, double milliseconds) { durations[op] = milliseconds; }
void sim_clear_durations() { durations.clear(); }

// A kernel that bypasses the dispatcher.
void sim_launch_unseen(double milliseconds, const char* name, int device) {
  launch(device < 0 ? guard().getDevice() : c10::Device(kType, device), milliseconds, name, true);
}

// Gives a tensor a node in C++, whose backward launches a kernel without calling any op.
void sim_add_cpp_function(c10::TensorImpl* impl, double milliseconds) {
  using torch::autograd::variable_list;
  struct Launching : torch::autograd::Node {
    variable_list apply(variable_list&& gradients) override {
      sim_launch_unseen(milliseconds, "cpp_backward", -1);
      return std::move(gradients);
    }
    double milliseconds = 0;
  };
  const at::Tensor tensor(c10::intrusive_ptr<c10::TensorImpl>::reclaim_copy(impl));
  auto* node = new Launching;
  node->milliseconds = milliseconds;
  node->set_next_edges(torch::autograd::collect_next_edges(tensor));
  using Pointer = decltype(torch::autograd::Edge::function);
  torch::autograd::set_history(tensor, Pointer(std::unique_ptr<torch::autograd::Node>(node)));
}

void sim_launch_given(int stream, double start, double end, const char* name, bool by_driver) {
  sim_launch_at(handle_of(stream), start, end, name, by_driver);
}

void sim_hold(int stream, double time) { sim_hold_until(handle_of(stream), time); }

void sim_replay(int graph) {
  const c10::Stream stream = guard().getStream(guard().getDevice());
  sim_replay_on(static_cast<Stream*>(guard().getStreamNativeHandle(stream)), graph);
}

// Streams are numbered as they are named here.
int sim_stream(int device, bool fresh) {
  const c10::Device where(kType, static_cast<c10::DeviceIndex>(device));
  streams.push_back(fresh ? guard().getNewStream(where) : guard().getStream(where));
  return static_cast<int>(streams.size()) - 1;
}

void sim_use_stream(int stream) { guard().exchangeStream(streams.at(stream)); }
int sim_capture(int stream, bool on) { return sim_set_capturing(handle_of(stream), on); }

void sim_wait_stream(int waiter, int awaited) {
  c10::Event event(kType);
  event.record(streams.at(awaited));
  event.block(streams.at(waiter));
}
}

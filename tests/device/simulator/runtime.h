// A simulated device runtime with CUDA's calls, error codes and rules.
//
// Built with STAND_IN, its calls have CUDA's own names, and take the place of libcudart's under
// torch's real CUDA guard. Otherwise they begin with "sim", behind the guard in backend.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#ifdef STAND_IN
#define API(name) cuda##name
#define DRIVER(name) cu##name
#else
#define API(name) sim##name
#define DRIVER(name) sim##name
#endif

struct Stream;  // null is the current device's default stream
struct Event;

extern "C" {
int API(GetDeviceCount)(int* count);
int API(GetDevice)(int* device);
int API(SetDevice)(int device);
int API(GetLastError)();
int API(DeviceSynchronize)();
int API(StreamCreateWithPriority)(Stream** stream, unsigned flags, int priority);
int API(StreamIsCapturing)(Stream* stream, int* status);
int API(StreamWaitEvent)(Stream* stream, Event* event, unsigned flags);
int API(StreamSynchronize)(Stream* stream);
int API(EventCreateWithFlags)(Event** event, unsigned flags);
int API(EventDestroy)(Event* event);
int API(EventRecord)(Event* event, Stream* stream);
int API(EventQuery)(Event* event);
int API(EventSynchronize)(Event* event);
int API(EventElapsedTime)(float* milliseconds, Event* start, Event* end);

// ATen launches through the runtime's calls, and Triton through the driver's.
int sim_launch(Stream* stream, double milliseconds, const char* name, bool by_driver);
void sim_launch_at(Stream* stream, double start, double end, const char* name, bool by_driver);
void sim_hold_until(Stream* stream, double time);
void sim_replay_on(Stream* stream, int graph);
bool sim_has_context(int device);
bool sim_is_faulted();
void sim_violate(const char* what);
int sim_set_capturing(Stream* stream, bool on);
}

// Between the runtime and the stand-in for CUPTI.
struct SimLock {
  SimLock();
  ~SimLock();
};
double sim_now();
bool sim_has_passed(double time);
void sim_tally(const char* name);
std::uint32_t trace_call(const char* name);
// How often records of calls have been turned off, or -1 while they are off.
long call_tracing_period();
void trace_work(const std::string& name, std::uint32_t correlation, int device, int stream,
                double start, double end, std::uint64_t node);

inline constexpr int kDevices = 2;
inline constexpr int kNotReady = 600;
inline constexpr unsigned kDisableTiming = 2;

#include "python/fatal_signals.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace flopsx {
namespace {

constexpr int kFatal[] = {SIGTERM, SIGHUP};
constexpr time_t kLongestDelaySeconds = 5;

PyObject* fatal_listener = nullptr;
timer_t deadlines[std::size(kFatal)];  // each sends its signal again
bool has_deadline[std::size(kFatal)];
std::atomic<int> caught{0};

int tell_listener(void*) {
  Py_XDECREF(PyObject_CallNoArgs(fatal_listener));
  resume_fatal_signal();
  return 0;
}

// The default action is back in place by now, so the deadline or a second signal ends the process.
void on_fatal_signal(int number) {
  const itimerspec delay{.it_value = {.tv_sec = kLongestDelaySeconds}};
  timer_settime(deadlines[number != kFatal[0]], 0, &delay, nullptr);
  if (caught.exchange(number) == 0) Py_AddPendingCall(tell_listener, nullptr);
}

bool is_action(int number, void (*handler)(int)) {
  struct sigaction action{};
  return sigaction(number, nullptr, &action) == 0 && action.sa_handler == handler;
}

// A child has none of the parent's timers, and no profile yet.
void restore_defaults() {
  caught = 0;
  std::ranges::fill(has_deadline, false);
  for (const int number : kFatal) {
    if (is_action(number, on_fatal_signal)) signal(number, SIG_DFL);
  }
}

}  // namespace

void delay_fatal_signals(PyObject* on_signal) {
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, restore_defaults);
  Py_XSETREF(fatal_listener, Py_NewRef(on_signal));
  for (std::size_t index = 0; index < std::size(kFatal); ++index) {
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = kFatal[index];
    if (!is_action(kFatal[index], SIG_DFL)) continue;
    if (!has_deadline[index] && timer_create(CLOCK_MONOTONIC, &event, &deadlines[index])) continue;
    has_deadline[index] = true;
    struct sigaction action{};
    action.sa_handler = on_fatal_signal;
    action.sa_flags = SA_RESETHAND | SA_NODEFER | SA_RESTART;
    sigaction(kFatal[index], &action, nullptr);
  }
}

bool has_fatal_signal() { return caught != 0; }

void resume_fatal_signal() {
  if (const int number = caught) {
    signal(number, SIG_DFL);
    kill(getpid(), number);
  }
}

}  // namespace flopsx

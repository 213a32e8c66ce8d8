#include <pybind11/stl.h>

#include <chrono>
#include <cmath>
#include <unordered_set>

#include "python/bindings/parts.h"
#include "python/user_formulas.h"
#include "python/values.h"
#include "torch/scopes/ranges.h"
#include "torch/thread/state.h"

namespace py = pybind11;

namespace flopsx {
namespace {

PyObject* range_handler = nullptr;

std::optional<SiteNumber> ask_for_region(std::string_view name) {
  if (!Py_IsInitialized()) return std::nullopt;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* answer = PyObject_CallFunction(
      range_handler, "N", PyUnicode_DecodeUTF8(name.data(), name.size(), "backslashreplace"));
  std::optional<SiteNumber> site;
  if (answer && PyLong_Check(answer)) site = PyLong_AsUnsignedLongMask(answer);
  Py_XDECREF(answer);
  if (PyErr_Occurred()) clear_or_defer_error();
  PyGILState_Release(gil);
  return site;
}

// Turns kept steps into Python values, with times in nanoseconds since `origin`.
class Listing {
 public:
  explicit Listing(Tick origin) : origin_(origin) {}

  double seconds_at(Tick tick) const {
    return static_cast<double>(static_cast<std::int64_t>(tick - origin_)) * seconds_per_tick_;
  }

  // flopsx/capture/timeline/tracks.py names the fields.
  py::tuple step(const TracedStep& step, bool is_slowest) {
    py::list on_host, on_streams;
    for (const HostWork& work : step.on_host) {
      on_host.append(py::make_tuple(at(work.start), at(work.end), number(work.account),
                                    number(work.op), work.thread));
    }
    for (const StreamWork& work : step.on_streams) {
      const double start = seconds_at(step.start.host) + step.offset_of(work, seconds_per_tick_);
      on_streams.append(py::make_tuple(std::llround(start * 1e9), work.nanoseconds,
                                       number(work.row), steal_or_throw(op_name(work.kernel)),
                                       work.device, work.stream));
    }
    return py::make_tuple(step.index, at(step.start.host), at(step.end.host), is_slowest,
                          step.dropped, on_host, on_streams);
  }

  // Describes the rows that the steps refer to. Their pointers are only compared, because a
  // captured graph's rows may have been freed. Such rows are left out.
  py::dict rows(const Table& table) const {
    py::dict found;
    table.for_each([&](const Key& key, const Row& row) {
      if (!rows_.contains(&row)) return;
      found[py::int_(reinterpret_cast<std::uintptr_t>(&row))] =
          steal_or_throw(to_python(key, row.shapes));
    });
    return found;
  }

 private:
  long long at(Tick tick) const { return std::llround(seconds_at(tick) * 1e9); }

  std::uintptr_t number(const Row* row) {
    rows_.insert(row);
    return reinterpret_cast<std::uintptr_t>(row);
  }

  const Tick origin_;
  const double seconds_per_tick_ = clock::seconds_per_tick();
  std::unordered_set<const Row*> rows_;
};

// A recording's timeline, as Python sees it. The GIL serializes its calls.
class Handle {
 public:
  Handle(std::shared_ptr<Recording> recording, std::size_t last, std::size_t slowest)
      : recording_(std::move(recording)), timeline_(recording_->keep_timeline(last, slowest)) {
    restart();
    pause();
  }

  void mark() { timeline_.mark(cut()); }
  void restart() { timeline_.restart(cut()); }

  void close(std::int64_t index, double seconds, bool observed) {
    observed ? timeline_.keep(index, seconds) : timeline_.skip();
  }

  // Work between pause() and resume() is part of no step.
  void pause() {
    if (paused_) return;
    paused_ = cut();
    timeline_.collect();
  }

  void resume() {
    if (std::exchange(paused_, std::nullopt)) timeline_.leave_out(cut());
  }

  // `open` has the index and the seconds of the open step, if that counts as one.
  py::tuple read(std::optional<std::pair<std::int64_t, double>> open) {
    const Instant now = cut();
    paused_ ? timeline_.collect_streams() : timeline_.collect();
    const std::chrono::duration<double> date = std::chrono::system_clock::now().time_since_epoch();
    // The steps are copied, since making Python objects can run a finalizer, which can let another
    // thread end a step.
    std::vector<std::pair<TracedStep, bool>> copies;
    {
      TracedStep latest;
      if (open) {
        latest = timeline_.open_step(paused_.value_or(now));
        std::tie(latest.index, latest.seconds) = *open;
      }
      for (const auto& [step, is_slowest] : timeline_.kept(open ? &latest : nullptr)) {
        copies.emplace_back(*step, is_slowest);
      }
    }
    Listing listing(copies.empty() ? now.host : copies.front().first.start.host);
    py::list steps;
    for (const auto& [step, is_slowest] : copies) steps.append(listing.step(step, is_slowest));
    return py::make_tuple(date.count() - listing.seconds_at(now.host), steps,
                          listing.rows(recording_->table), timeline_.has_cut_steps());
  }

 private:
  // Returns the current time, and logs the calling thread's time in its scope up to then, since
  // that scope may be a region around the whole loop.
  Instant cut() {
    const Instant now{clock::now(), recording_->source().timestamp()};
    const ThreadState* state = ThreadState::if_observing();
    if (state && state->recording() == recording_.get())
      state->thread_recording->stack.trace_interval(now.host);
    return now;
  }

  const std::shared_ptr<Recording> recording_;
  Timeline& timeline_;
  std::optional<Instant> paused_;
};

}  // namespace

void bind_timeline(py::module_& module) {
  py::class_<Handle>(module, "Timeline", py::module_local())
      .def(py::init<std::shared_ptr<Recording>, std::size_t, std::size_t>())
      .def("mark", &Handle::mark)
      .def("close", &Handle::close)
      .def("restart", &Handle::restart)
      .def("pause", &Handle::pause)
      .def("resume", &Handle::resume)
      .def("read", &Handle::read);

  module.def("set_range_handler", [](py::handle handler) {
    Py_XSETREF(range_handler, Py_NewRef(handler.ptr()));
    range_namer = ask_for_region;
  });
  module.def("follow_ranges",
             [](Recording& recording, bool on) { recording.range_names.is_on = on; });
  module.def("excess_ranges", [](const Recording& recording) {
    return std::pair(recording.range_names.folded.load(), recording.range_names.ignored.load());
  });
}

}  // namespace flopsx

#include <pybind11/stl.h>

#include <cmath>

#include "python/bindings/parts.h"
#include "python/values.h"
#include "recording/snapshot.h"
#include "recording/steps/step_log.h"
#include "torch/backward/engine.h"
#include "torch/compiled/generated_code.h"
#include "torch/device/guard_events.h"
#include "torch/scopes/updates.h"
#include "torch/thread/facts.h"
#include "torch/thread/state.h"

namespace py = pybind11;
using namespace py::literals;

namespace flopsx {
namespace {

using Reading = StepLog::Reading;
using Work = std::optional<double>;

// A row's difference from the usual step is left out if it is below this share of the step.
constexpr double kLeastShare = 1e-4;

StepFacts facts_of(std::uint64_t index, double seconds, bool observed, double loading,
                   double compiling, Work samples, Work tokens) {
  return {index, seconds, seconds, loading, 0, compiling, samples, tokens, observed};
}

// A region around the whole loop has time that no push or pop has charged yet.
void charge_open_scopes() {
  ThreadRecording* thread_recording = ThreadState::current().thread_recording;
  if (thread_recording && !thread_recording->stack.empty())
    thread_recording->stack.relocate(next_node_number(), clock::now(), [](Frame&) {});
}

py::tuple slowdown_to_python(const Key& key, double seconds) {
  return py::make_tuple(key.scope, static_cast<int>(key.phase),
                        key.accuracy == Accuracy::collective, seconds);
}

// Describes a slow step. All times but `seconds` are differences from the usual step.
py::dict slow_step(const Step& step, const Reading& reading) {
  const Step& usual = reading.usual;
  py::list slowdowns;
  for (std::size_t row = 0; row < step.ticks.size(); ++row) {
    const double usual_ticks = row < usual.ticks.size() ? usual.ticks[row] : 0;
    const double seconds = (step.ticks[row] - usual_ticks) * reading.seconds_per_tick;
    if (std::abs(seconds) > kLeastShare * step.seconds)
      slowdowns.append(slowdown_to_python(reading.keys[row], seconds));
  }
  const auto& on_device = step.device_slowdown;
  return py::dict("index"_a = step.index, "seconds"_a = step.seconds, "observed"_a = step.observed,
                  "tokens"_a = step.tokens, "follows_device"_a = step.follows_device,
                  "host_seconds"_a = step.host_seconds - usual.host_seconds,
                  "loading"_a = step.loading - usual.loading,
                  "collecting"_a = step.collecting - usual.collecting,
                  "compiling"_a = step.compiling - usual.compiling, "slowdowns"_a = slowdowns,
                  "device_slowdown"_a =
                      on_device ? py::object(slowdown_to_python(on_device->key, on_device->seconds))
                                : py::none());
}

py::dict figures(const Reading& reading) {
  const StepStatistics& all = reading.statistics;
  py::list histogram, series;
  for (std::size_t bucket = 0; bucket < all.histogram.size(); ++bucket) {
    if (all.histogram[bucket]) histogram.append(py::make_tuple(bucket, all.histogram[bucket]));
  }
  for (const auto& [first, steps, sum, min, max] : all.series) {
    series.append(py::make_tuple(first, steps, sum / static_cast<double>(steps), min, max));
  }
  py::list sizes;
  for (const auto& [steps, tokens, sum, max, slowest] : all.sizes) {
    if (steps) sizes.append(py::make_tuple(steps, tokens / steps, sum / steps, max, slowest));
  }
  const auto rate = [](StepStatistics::Rate each) {
    return each.seconds > 0 ? Work(each.work / each.seconds) : Work();
  };
  return py::dict("count"_a = all.count, "mean"_a = all.mean, "squares"_a = all.squares,
                  "on_device"_a = all.on_device, "samples_per_second"_a = rate(all.samples),
                  "tokens_per_second"_a = rate(all.tokens), "histogram"_a = histogram,
                  "series"_a = series, "sizes"_a = sizes);
}

// Keeps the recording alive, since the snapshot's shapes point into it.
struct KeptSnapshot {
  std::shared_ptr<Recording> recording;
  Snapshot snapshot;
};

}  // namespace

void bind_steps(py::module_& module) {
  py::class_<Reading>(module, "StepReading", py::module_local())
      .def("figures", figures)
      .def("slowest",
           [](const Reading& self) {
             py::list steps;
             for (const Step& step : self.statistics.slowest) steps.append(slow_step(step, self));
             return steps;
           })
      .def("first",
           [](const Reading& self) {
             return self.first ? py::object(slow_step(*self.first, self)) : py::none();
           })
      .def("without_first", [](const Reading& self) {
        return Reading{self.later.value(), self.usual, self.keys, self.seconds_per_tick};
      });

  py::class_<StepFacts>(module, "StepFacts", py::module_local()).def(py::init(&facts_of));

  // The GIL serializes calls to the log.
  py::class_<StepLog>(module, "StepLog", py::module_local())
      .def(py::init(
          [](std::shared_ptr<Recording> recording, std::uint64_t skip, bool shares_first_event) {
            return std::make_unique<StepLog>(std::move(recording), guard_events(), skip,
                                             shares_first_event);
          }))
      .def("expect_device",
           [](StepLog& self, const std::string& type) {
             self.laps().expect(device_type_named(type));
           })
      .def("resume", &StepLog::resume)
      .def("pause", &StepLog::pause)
      .def("restart", &StepLog::restart)
      .def("on_collection",
           [](StepLog& self, py::handle phase, py::handle) {
             if (ThreadState::current().muted) return;  // compiling is part of no step's time
             self.note_collection(PyUnicode_CompareWithASCIIString(py::str(phase).ptr(), "start") ==
                                  0);
           })
      .def("end_step",
           [](StepLog& self, std::uint64_t index, double seconds, bool observed, double loading,
              double compiling, Work samples, Work tokens, double own_seconds) {
             if (observed) charge_open_scopes();
             StepFacts facts =
                 facts_of(index, seconds, observed, loading, compiling, samples, tokens);
             facts.own_seconds = own_seconds;
             self.end_step(facts);
           })
      .def("garbage_seconds", &StepLog::garbage_seconds)
      .def("add", &StepLog::add)
      .def("extend", &StepLog::extend)
      .def("drop_device_time", &StepLog::drop_device_time)
      .def("drop_lines", &StepLog::drop_lines)
      .def("usual_seconds", &StepLog::usual_seconds)
      .def("fixed_share", [](const StepLog& self) { return self.cost().fixed_share(); })
      .def("observation_cost",
           [](const StepLog& self) -> std::optional<std::pair<double, double>> {
             const auto& cost = self.cost().estimate();
             return cost ? std::optional(std::pair(cost->mean, cost->error)) : std::nullopt;
           })
      .def("read", &StepLog::read);

  py::class_<KeptSnapshot>(module, "Snapshot", py::module_local())
      .def(py::init([](const std::shared_ptr<Recording>& recording) {
        Route::settle_all();
        return KeptSnapshot{recording, Snapshot(*recording)};
      }))
      .def("columns",
           [](const KeptSnapshot& self) { return steal_or_throw(to_python(self.snapshot)); });

  module.def("has_run_backward", [](const Recording& recording) {
    return engine_calls_so_far() != recording.backward.calls_before;
  });
  module.def("idle_seconds", [](const Recording& recording) { return recording.idle_seconds(); });
  module.def("add_parameter_shape",
             [](Recording& recording, const std::vector<std::int64_t>& sizes) {
               recording.parameter_shapes.add(sizes);
             });
  module.def("enter_update", enter_update);
  module.def("continue_update", [] {
    const ThreadState& state = ThreadState::current();
    if (!state.thread_recording) return;
    state.thread_recording->update.begin(state.recording()->optimizer_steps.load() - 1);
  });
  module.def("interrupt_update", [] {
    if (const auto* own = ThreadState::current().thread_recording) own->update.interrupt();
  });
  module.def("is_in_module", [] { return ThreadState::current().open_calls > 0; });
}

}  // namespace flopsx

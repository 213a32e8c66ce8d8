#include <pybind11/stl.h>

#include "python/bindings/parts.h"
#include "python/lines/sampler.h"
#include "python/lines/value_reads.h"
#include "torch/taps/tap_registry.h"

namespace py = pybind11;

namespace flopsx {
namespace {

// pybind11's own conversions refuse the lone surrogates that a file's name may have.
py::str text_of(const std::u32string& text) {
  const auto length = static_cast<Py_ssize_t>(text.size());
  return py::reinterpret_steal<py::str>(
      PyUnicode_FromKindAndData(PyUnicode_4BYTE_KIND, text.data(), length));
}

std::u32string characters_of(const py::str& text) {
  std::u32string characters(py::len(text), U'\0');
  for (std::size_t index = 0; index < characters.size(); ++index) {
    characters[index] = PyUnicode_ReadChar(text.ptr(), static_cast<Py_ssize_t>(index));
  }
  return characters;
}

py::list source_lines(const Sampler& sampler) {
  py::list found;
  for (const auto& each : sampler.source->lines()) {
    found.append(py::make_tuple(text_of(each.file), each.line, text_of(each.function),
                                text_of(each.caller_file), each.caller_line, each.is_in_loader));
  }
  return found;
}

py::dict line_totals(const Sampler& sampler, bool with_open_step) {
  py::dict found;
  for (const auto& [place, amounts] : sampler.recording->lines->totals(with_open_step)) {
    found[py::make_tuple(place.line, place.scope)] =
        py::make_tuple(amounts.seconds, amounts.host_reads, amounts.device_reads);
  }
  return found;
}

py::list lines_of_ops(const Sampler& sampler) {
  py::list found;
  sampler.recording->table.for_each([&](const Key& key, const Row& row) {
    if (const LineId line = row.line.load(std::memory_order_relaxed)) {
      found.append(py::make_tuple(row.line_size.load(), py::bytes(op_names().at(key.op)), key.scope,
                                  static_cast<int>(key.phase), line));
    }
  });
  return found;
}

}  // namespace

void bind_lines(py::module_& module) {
  module.def("can_read_frames", FrameReader::works);
  module.def("watch_value_reads",
             [](py::handle type, bool on) { watch_value_reads(type.ptr(), on); });
  py::class_<Sampler>(module, "Sampler", py::module_local())
      .def(py::init([](std::shared_ptr<Recording> recording, const py::str& torch,
                       const py::str& flopsx, const py::str& standard) {
        const SourceLines::Folders folders{characters_of(torch), characters_of(flopsx),
                                           characters_of(standard)};
        return std::make_unique<Sampler>(std::move(recording), folders);
      }))
      .def("start", &Sampler::start)
      .def("stop", &Sampler::stop)
      .def("follow", &Sampler::follow)
      .def("lines", source_lines)
      .def("totals", line_totals)
      .def("of_ops", lines_of_ops)
      .def("excesses", [](const Sampler& self) {
        py::dict found;
        for (const auto& [step, line, seconds] : self.recording->lines->excesses()) {
          found[py::int_(step)] = py::make_tuple(line, seconds);
        }
        return found;
      });
}

}  // namespace flopsx

// Device events through torch's device guard interface, which needs no toolkit at build time.
#pragma once

#include <cstdint>
#include <string>

#include "device/events/event_device.h"

namespace flopsx {

// Returns the process's one EventDevice. Its events are pooled and never destroyed: after a device
// fault, or once the driver has shut down at exit, destroying an event can abort the process.
EventDevice& guard_events();

// For a back end on which reading an event breaks a graph capture even in relaxed capture mode, as
// ROCm may.
void distrust_capture_modes(bool distrust);

// Blocks the reading of events while a capture is open on such a back end. Turning it on waits for
// any read in progress.
void hold_reads(bool on);

std::uint8_t device_type_named(const std::string& name);

}  // namespace flopsx

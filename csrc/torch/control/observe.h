// Turns observation on and off for the whole process.
#pragma once

#include <memory>

#include "recording/recording.h"

namespace flopsx {

// Attaches a recording, or none, and says whether work is observed. A recording that is attached
// but not armed follows regions, so that a region around the whole loop survives skipped steps.
void observe(std::shared_ptr<Recording> recording, bool armed);

}  // namespace flopsx

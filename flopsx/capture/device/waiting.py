"""Waits for the device to finish its work, unless it is stuck."""

import time

from flopsx.capture.device.accelerator import accelerator_type
from flopsx.capture.native import native

# A device that makes no progress for this long is taken to be stuck, as in a hung collective.
PATIENCE_SECONDS = 10.0
_LONGEST_SLEEP_SECONDS = 0.005


def wait_for_device(recording: native.Recording, has_steps: bool) -> bool:
    """Return whether the device has finished. Ctrl-C interrupts the wait."""
    # The end of a step has an event even if no op has named the device.
    wait = native.DeviceWait(recording, accelerator_type() if has_steps else None)
    fewest, progressed = None, time.monotonic()
    while unfinished := wait.unfinished():
        now = time.monotonic()
        if fewest is None or unfinished < fewest:
            fewest, progressed = unfinished, now
        elif now - progressed > PATIENCE_SECONDS:
            return False
        time.sleep(min(_LONGEST_SLEEP_SECONDS, (now - progressed) / 8))
    return True

"""Decides whether a job fits into a device's memory."""

from flopsx.hardware.cards import hardware_of
from flopsx.result.profile import ProfileData

_RUNTIME_BYTES = 10**9  # the context, kernels' code and libraries' workspaces
_COMMUNICATION_BYTES = 4 * 10**8
_FRAGMENTS = 0.05


def needed_bytes(peak_bytes: int, is_distributed: bool) -> int:
    """Returns the peak of the tensors, plus room for the runtime and for fragmentation."""
    fixed = _RUNTIME_BYTES + _COMMUNICATION_BYTES * is_distributed
    return peak_bytes + int(peak_bytes * _FRAGMENTS) + fixed


def capacity_of(profile: ProfileData) -> int | None:
    return hardware.memory_bytes if (hardware := hardware_of(profile)) else None


def needed_by(profile: ProfileData) -> int | None:
    if profile.memory is None:
        return None
    return needed_bytes(profile.memory.peak_bytes, bool(profile.collectives))


def fits(profile: ProfileData) -> bool | None:
    """Whether the job fits, or None if that is unknown, as after running out of memory.

    Without `memory=True`, the only possible answer is False, when the weights alone are too large.
    """
    capacity, needed, total = capacity_of(profile), needed_by(profile), profile.total
    if capacity is None or (profile.memory and profile.memory.out_of_memory):
        return None
    if needed is not None:
        return needed <= capacity
    is_whole = total.local_params == total.params and profile.environment.device_count == 1
    return False if is_whole and (total.param_bytes or 0) > capacity else None

"""Calls the code that a live profile applies to kernel records, in a library without torch."""

import ctypes
import functools
from array import array
from typing import Any

from flopsx.toolchain.binary import find_or_build
from flopsx.toolchain.target import PORTABLE

FIELDS = 7  # of each piece of work, as in csrc/portable/intervals.cpp


@functools.cache
def _library() -> Any:
    library = ctypes.CDLL(str(find_or_build(PORTABLE)))
    address, number = ctypes.c_void_p, ctypes.c_int64
    library.flopsx_sweep.argtypes = [address, number, number, address, address]
    library.flopsx_short_name.argtypes = [ctypes.c_char_p, ctypes.c_char_p, number]
    library.flopsx_sweep.restype = library.flopsx_short_name.restype = ctypes.c_bool
    return library


def sweep(work: "array[int]", busy: "array[int]", idle: "array[int]") -> None:
    """Adds to each row the time for which it kept one device busy, and idle."""
    first, busy_at, idle_at = (each.buffer_info()[0] for each in (work, busy, idle))
    if not _library().flopsx_sweep(first, len(work) // FIELDS, len(busy), busy_at, idle_at):
        raise MemoryError


def short_name(symbol: str) -> tuple[str, bool]:
    """Returns a kernel's name without its arguments, and whether it is NCCL's or RCCL's."""
    name = ctypes.create_string_buffer(256)
    is_collective = _library().flopsx_short_name(symbol.encode(errors="replace"), name, len(name))
    return name.value.decode(), is_collective

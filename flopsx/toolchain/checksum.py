"""Appends a checksum to a binary, where the dynamic loader ignores it, and verifies it.

Loading a truncated or corrupted binary kills the process with a signal, so each binary is checked
first. The checksum is inside the file so that it is copied along with it.
"""

import zlib
from pathlib import Path


def with_checksum(binary: bytes) -> bytes:
    return binary + _trailer_of(binary)


def has_valid_checksum(path: Path) -> bool:
    try:
        data = path.read_bytes()
    except OSError:
        return False
    length = len(_trailer_of(b""))
    return data[-length:] == _trailer_of(data[:-length])


def _trailer_of(binary: bytes) -> bytes:
    return b"\nflopsx crc32 %08x\n" % zlib.crc32(binary)

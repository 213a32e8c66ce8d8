"""Opens a file that may be gzipped or a pipe, and tells a saved profile from a trace."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from flopsx.storage.document import FORMAT
from flopsx.storage.files import PathLike

_GZIP = b"\x1f\x8b"
_GZIP_FORMAT = 16 + zlib.MAX_WBITS
_HEAD_BYTES, _PACKED_READ_BYTES = 1 << 22, 1 << 13
_TRACE_KEYS = (b'"traceEvents"', b'"schemaVersion"', b'"ph"')


class Source:
    """The bytes of a file, unpacked. `head` has the first few megabytes, and `read()` the rest."""

    def __init__(self, name: str, file: io.BufferedReader) -> None:
        self.name, self._file = name, file
        self._stored_bytes = os.fstat(file.fileno()).st_size  # 0 for a pipe
        self._is_gzipped = file.peek(2).startswith(_GZIP)
        # The size is estimated from the file's position, and gzip would read far ahead of its need.
        packed: Any = SimpleNamespace(read=lambda size: file.read(min(size, _PACKED_READ_BYTES)))
        self._stream = gzip.GzipFile(fileobj=packed, mode="rb") if self._is_gzipped else file
        self.position = 0
        self.head = self.read(_HEAD_BYTES)

    @property
    def is_trace(self) -> bool:
        if FORMAT.encode() in self.head[:4096]:
            return False
        text = self.head.replace(b"\0", b"")  # UTF-16 has zeros between the letters
        return any(key in text for key in _TRACE_KEYS) and f'"{FORMAT}"'.encode() not in text

    @property
    def expected_bytes(self) -> int:
        """The unpacked size. For a gzipped file it is an estimate from the part read so far."""
        if not (self._is_gzipped and self._stored_bytes):
            return max(self._stored_bytes, self.position)
        return self.position * self._stored_bytes // self._file.tell()

    def read(self, size: int) -> bytes:
        try:
            data = self._stream.read(size)
        except EOFError:
            raise ValueError(f"{self.name} is truncated: its gzip data end too early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{self.name} is damaged: it cannot be unpacked: {error}") from None
        self.position += len(data)
        return data

    def is_over(self, limit: int) -> bool:
        """Whether the whole is known to exceed `limit` bytes. Ask again after each read."""
        if self.position > limit or self.expected_bytes <= limit:
            return self.position > limit
        if not self._is_gzipped:
            return True
        # Unpacking alone is many times faster than parsing, so it settles the estimate first.
        self._stored_bytes = 0
        return _unpacks_to_over(self.name, limit)


def _unpacks_to_over(path: str, limit: int) -> bool:
    stored, size, member = os.path.getsize(path), 0, zlib.decompressobj(_GZIP_FORMAT)
    with open(path, "rb") as file, contextlib.suppress(zlib.error):  # read() reports any damage
        while size <= limit and (data := member.unused_data or file.read(1024)):
            member = zlib.decompressobj(_GZIP_FORMAT) if member.eof else member
            size += len(member.decompress(data))
            # The parts of a trace pack about equally well, so a good part of it tells enough.
            if 8 * size > limit and size * stored > 1.5 * limit * file.tell():
                return True
    return size > limit


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[Source]:
    with open(path, "rb") as file:
        yield Source(os.fsdecode(path), file)


def limit_mb(variable: str, default: int) -> int:
    """The size limit that an environment variable sets."""
    setting = os.environ.get(variable) or str(default)
    if not setting.isdecimal():
        raise ValueError(f"{variable} must be a whole number of megabytes, not {setting!r}")
    return int(setting)

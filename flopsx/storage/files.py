"""Writes a file whole or not at all, and appends to a stream instead of replacing it."""

import contextlib
import errno
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]

_DESCRIPTOR = re.compile(r"/(?:dev|proc/(\w+))/fd/(\d+)")


def write_atomically(path: PathLike, text: str) -> None:
    """Replaces a file, so that a reader finds the old or the new one even if the writer dies."""
    data = text.encode("utf-8", "backslashreplace")
    if (stream := _stream(path)) is not None:
        for standard in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # None, broken or closed
                standard.flush()
        with open(stream, "ab", closefd=not isinstance(stream, int)) as file:
            file.write(data)
        return
    with _draft_of(path) as (draft, target), draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def check_writable(path: PathLike) -> None:
    """Raises the OSError that writing would raise, and changes no file."""
    if _stream(path) is None:
        with _draft_of(path):
            pass


def _stream(path: PathLike) -> int | PathLike | None:
    """The descriptor or path to append to, or None if `path` is an ordinary file."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    name = os.path.abspath(path)
    while not (link := _DESCRIPTOR.fullmatch(name)) and os.path.islink(name):
        name = os.path.abspath(os.path.join(os.path.dirname(name), os.readlink(name)))
    # A stream that is opened again has a position of its own, so the job would overwrite the text.
    for descriptor in (int(link[2]),) if link else (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(found, os.fstat(descriptor)):
                os.write(descriptor, b"")  # raises if the descriptor is read-only
                return descriptor
    if link and link[1] in (None, "self", str(os.getpid())):
        raise OSError(errno.EBADF, "that stream is not open for writing", os.fspath(path))
    return path if link or Path(path).is_fifo() or Path(path).is_char_device() else None


@contextlib.contextmanager
def _draft_of(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """Yields a temporary file and the target beside it, after checking that it can be replaced."""
    name, target = os.fspath(path), Path(os.path.realpath(path))
    if target.is_dir() or name.endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "it is a folder, not a file", name)
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "it is a socket or a disk, not a file", name)
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "the file is read-only", name)
    draft = target.with_name(f".flopsx-{os.urandom(6).hex()}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        reason = error.strerror if target.parent.is_dir() else "its folder does not exist"
        raise OSError(error.errno, reason, name) from None
    try:
        yield draft, target
    finally:
        draft.unlink(missing_ok=True)

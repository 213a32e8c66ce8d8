"""Reads a file that holds a saved profile or a torch.profiler trace."""

from flopsx.result.profile import ProfileData
from flopsx.storage import reader
from flopsx.storage.document import ProfileTables, tables_of
from flopsx.storage.files import PathLike
from flopsx.storage.source import opened
from flopsx.storage.values import SeenColumns
from flopsx.traces.profile import read_trace


def read_profile(path: PathLike) -> ProfileData:
    with opened(path) as source:
        return read_trace(source) if source.is_trace else reader.read_profile(source)


def read_tables(path: PathLike, seen: SeenColumns) -> ProfileTables:
    with opened(path) as source:
        if source.is_trace:
            return tables_of(read_trace(source))
        return reader.read_tables(source, seen)

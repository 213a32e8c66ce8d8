"""Decodes the JSON of a trace piece by piece, so that the whole text is never in memory."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from flopsx.storage.source import Source, limit_mb

_LIMIT_VARIABLE = "FLOPSX_MAX_TRACE_MB"
_DEFAULT_LIMIT_MB = 4000
_PIECE_BYTES = 1 << 22
# The most text that may precede the events, follow them, or make up one of them.
_MOST_PENDING = 1 << 26
_MOST_TRIES = 4

_EVENTS = re.compile(r'"traceEvents"\s*:\s*\[|\A\s*\[')
_BETWEEN_EVENTS = re.compile(r'\}\s*,(?=\s*\{\s*"(?:ph|name|cat|args|ts|pid|dur|id|bp)")')
# Kineto writes JSON by hand. Some releases leave a value out, or write one that JSON lacks.
_BAD_VALUE = re.compile(r'": *(?:N/A|-?(?i:nan|inf(?:inity)?))? *(?=[,}\n])(?!\s*[\[{])')
# It also copies the names of ranges as they are, with any quote, backslash or tab in them.
_NAME = re.compile(r'("name": )"((?:(?!", "|": ).)*)"(,\s*"pid": )')

ABSENT = msgspec.Raw()


class Arguments(msgspec.Struct, gc=False):
    correlation: int = -1
    sequence: int = msgspec.field(name="Sequence number", default=-1)
    forward_thread: int = msgspec.field(name="Fwd thread id", default=0)
    sizes: msgspec.Raw = msgspec.field(name="Input Dims", default=ABSENT)
    types: msgspec.Raw = msgspec.field(name="Input type", default=ABSENT)
    values: msgspec.Raw = msgspec.field(name="Concrete Inputs", default=ABSENT)
    strides: msgspec.Raw = msgspec.field(name="Input Strides", default=ABSENT)
    # Only the releases that have no category for ranges write this.
    iteration: int | None = msgspec.field(name="Trace iteration", default=None)
    collective: str | None = msgspec.field(name="Collective name", default=None)
    elements_in: int | None = msgspec.field(name="In msg nelems", default=None)
    elements_out: int | None = msgspec.field(name="Out msg nelems", default=None)
    dtype: Any = None
    group: str | int | None = msgspec.field(name="Process Group Name", default=None)
    group_size: int | None = msgspec.field(name="Group size", default=None)
    group_sequence: int | None = msgspec.field(name="Seq", default=None)


class Event(msgspec.Struct, gc=False):
    """An event in Chrome's trace format. Times are microseconds."""

    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    id: int | str | None = None
    args: Arguments | None = None


class Device(msgspec.Struct):
    id: int | None = None
    name: str | None = None


class Distributed(msgspec.Struct):
    backend: str | None = None
    rank: int | None = None
    world_size: int | None = None
    pg_count: int | None = None


class Header(msgspec.Struct):
    """What a trace has besides its events, whether before or after them."""

    devices: list[Device] = msgspec.field(name="deviceProperties", default_factory=list)
    distributed: Distributed | None = msgspec.field(name="distributedInfo", default=None)
    base_nanoseconds: int = msgspec.field(name="baseTimeNanoseconds", default=0)
    cuda_version: Any = msgspec.field(name="cuda_runtime_version", default=None)
    hip_version: Any = msgspec.field(name="hip_runtime_version", default=None)
    other: Any = msgspec.field(name="otherData", default=None)
    events: list[Event] = msgspec.field(name="traceEvents", default_factory=list)


_decode_events = msgspec.json.Decoder(list[Event], strict=False).decode
_decode_header = msgspec.json.Decoder(Header, strict=False).decode


class Document:
    """Iterating yields lists of events. `header` is whole only after the last of them."""

    def __init__(self, source: Source) -> None:
        self.header = Header()
        self._source = source
        self._fault = "it has a single value of over 64 MB"

    def __iter__(self) -> Iterator[list[Event]]:
        opening, pending = None, ""
        for piece in self._pieces():
            pending += piece
            if opening is None and (opening := _opening_of(pending)) is not None:
                pending = pending[len(opening) :]
            if opening is not None:
                events, pending = self._leading_events(pending)
                yield events
            if len(pending) > _MOST_PENDING:
                raise ValueError(f"{self._source.name} is damaged: {self._fault}")
        yield self._last_events(opening or "", pending)

    def _pieces(self) -> Iterator[str]:
        source, limit = self._source, limit_mb(_LIMIT_VARIABLE, _DEFAULT_LIMIT_MB)
        decoder = codecs.getincrementaldecoder(json.detect_encoding(source.head))("replace")
        data = source.head
        while data:
            if source.is_over(limit * 10**6):
                raise ValueError(
                    f"{source.name} has over {limit:,} MB of text, which is too large for a trace. "
                    f"Record fewer steps, or raise {_LIMIT_VARIABLE}"
                )
            yield decoder.decode(data)
            data = source.read(_PIECE_BYTES)

    def _leading_events(self, text: str) -> tuple[list[Event], str]:
        """Decodes the whole events at the start of the text, and returns the rest too.

        A cut that is not between two events, as within a string, leaves JSON that does not decode.
        """
        for reach in (1 << 14, _PIECE_BYTES):
            cuts = list(_BETWEEN_EVENTS.finditer(text, max(0, len(text) - reach)))
            for cut in islice(reversed(cuts), _MOST_TRIES):
                with contextlib.suppress(msgspec.DecodeError):
                    events: list[Event] = self._decoded(
                        _decode_events, f"[{text[: cut.start() + 1]}]"
                    )
                    return events, text[cut.end() :]
        return [], text

    def _last_events(self, opening: str, text: str) -> list[Event]:
        is_array = opening.strip() == "["
        whole = f'{{"traceEvents":[{text}}}' if is_array else opening + text
        try:
            header: Header = self._decoded(_decode_header, whole)
        except msgspec.DecodeError:
            is_cut = "truncated" in self._fault
            cause = "truncated: it ends in the middle of its JSON" if is_cut else "damaged: "
            raise ValueError(
                f"{self._source.name} is {cause}{self._fault * (not is_cut)}"
            ) from None
        self.header = msgspec.structs.replace(header, events=[])
        return header.events

    def _decoded(self, decode: Any, text: str) -> Any:
        try:
            try:
                return decode(text)
            except msgspec.ValidationError:
                raise
            except msgspec.DecodeError:
                return decode(text := _repaired(text))
        except (msgspec.ValidationError, RecursionError) as error:
            cause = re.sub(r"\$(\.traceEvents)?\[\d+\]", "event", str(error))
            raise ValueError(
                f"{self._source.name} is damaged, or is not a torch.profiler trace: {cause}"
            ) from None
        except msgspec.DecodeError as error:
            self._fault = _described(str(error), text)
            raise


def _opening_of(text: str) -> str | None:
    """Returns the text up to the first event, or None if that has not come yet."""
    for found in _EVENTS.finditer(text):
        opening = text[: found.end()]
        if opening.strip() == "[":
            return opening
        with contextlib.suppress(msgspec.DecodeError, RecursionError):  # the key is a nested one
            msgspec.json.decode(_repaired(opening) + "]}", type=msgspec.Raw)
            return opening
    return None


def _repaired(text: str) -> str:
    def escaped(found: re.Match[str]) -> str:
        try:
            msgspec.json.decode(f'"{found[2]}"')
        except msgspec.DecodeError:
            return found[1] + json.dumps(found[2]) + found[3]
        return found[0]

    return _NAME.sub(escaped, _BAD_VALUE.sub('": null', text))


def _described(message: str, text: str) -> str:
    """Replaces a position within one piece, which tells a reader nothing, with the text there."""
    if not (found := re.search(r" \(byte (\d+)\)", message)):
        return message
    at = int(found[1])
    near = text.encode()[max(0, at - 40) : at + 20].decode(errors="replace")
    return f"{message[: found.start()]}, near {' '.join(near.split())!r}"

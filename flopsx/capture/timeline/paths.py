"""Finds the labels that enclose a row in the timeline: its regions, phase and modules."""

from collections.abc import Mapping
from typing import NamedTuple

from flopsx.capture.assemble.places import Place
from flopsx.result.parts.timeline import Label
from flopsx.result.tables import Columns
from flopsx.units import describe_shapes

Path = tuple[int, ...]  # the numbers of labels, outermost first


class Key(NamedTuple):
    scope: int
    phase: str
    op: str | None
    accuracy: str
    shapes: tuple[tuple[int, ...], ...] | None


class Paths:
    """Rows are identified by address. An unknown or excluded row has an empty path."""

    def __init__(
        self, scopes: Columns, places: Mapping[int, Place], keys: Mapping[int, Key]
    ) -> None:
        self.labels: dict[Label, int] = {}
        links = zip(scopes["parent"], scopes["kind"], scopes["site"], strict=True)
        self._links = dict(zip(scopes["id"], links, strict=True))
        self._places = places
        self._keys = {
            row: key
            for row, key in keys.items()
            if key.scope in places and places[key.scope].is_in_steps
        }

    def around(self, row: int) -> Path:
        if (key := self._keys.get(row)) is None:
            return ()
        is_open, within = self._chain(key.scope, key.phase)
        # Backward work has the regions of its forward too, which have ended by then.
        while key.phase in ("forward", "optimizer") and within and within[0].kind == "region":
            is_open.append(within.pop(0))
        phase = [Label("phase", key.phase)] if within or key.phase != "forward" else []
        return tuple(map(self._number, dict.fromkeys([*is_open, *phase, *within])))

    def op(self, row: int) -> Path:
        key = self._keys.get(row)
        if key is None or key.op is None:
            return ()
        kind, detail = "op", describe_shapes(key.shapes) if key.shapes else None
        if key.accuracy == "collective":
            size = key.shapes[0][0] if key.shapes else 0
            kind, detail = "collective", f"{size} ranks" if size else None
        return (self._number(Label(kind, key.op, self._module(key), key.phase, detail)),)

    def on_stream(self, row: int, kernel: str | None) -> Path:
        """A kernel that an op launched lies within that op."""
        key = self._keys.get(row)
        if key is None:
            return ()
        path = self.around(row) + (self.op(row) if key.op != kernel else ())
        if kernel:
            name = kernel.removeprefix("kernel::")
            path += (self._number(Label("kernel", name, self._module(key), key.phase)),)
        return path

    def _module(self, key: Key) -> str | None:
        return self._places[key.scope].branch.module

    def _number(self, label: Label) -> int:
        return self.labels.setdefault(label, len(self.labels))

    def _chain(self, scope: int, phase: str) -> tuple[list[Label], list[Label]]:
        """Return the regions open on another thread, and the regions and modules around a scope."""
        tied: list[Label] = []
        within: list[Label] = []
        while scope:
            place = self._places[scope]
            scope, kind, site = self._links[scope]
            if kind == "during" and site in self._places:
                around = (label for part in self._chain(site, phase) for label in part)
                tied[:0] = [label for label in around if label.kind == "region"]
            elif kind == "region" and place.fused_op is None and place.region and place.region.name:
                within.append(Label("region", place.region.name))
            elif kind == "module" and place.is_call and (called := place.branch.site):
                name = place.branch.name
                within.append(Label("module", name or called.type, name, phase, called.type))
        return tied, within[::-1]

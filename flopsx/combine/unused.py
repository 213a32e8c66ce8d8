"""Tells the parameters that no rank used from those that only some did."""

from collections import defaultdict

from flopsx.result.parts.unused import NO_USE, SOME_STEPS, UnusedParameter
from flopsx.result.ranks import PartlyUsed
from flopsx.result.tables import module_names
from flopsx.storage.document import ProfileTables


class UnusedMerger:
    def __init__(self) -> None:
        self._sums: dict[str, UnusedParameter] = {}
        self._never_on: defaultdict[str, list[int]] = defaultdict(list)
        self._missed_on: defaultdict[str, list[int]] = defaultdict(list)
        self._ranks_with: defaultdict[tuple[str | None, ...], list[int]] = defaultdict(list)
        self._steps: dict[int, int] = {}

    def add(self, tables: ProfileTables, rank: int) -> None:
        self._steps[rank] = tables.head.steps
        # A rank without a backward pass lists no unused parameter, although it used none.
        if any(any(tables.nodes[f"own.backward.{field}"]) for field in ("flops", "host_seconds")):
            self._ranks_with[module_names(tables.nodes)].append(rank)
        for each in tables.head.unused_parameters:
            known = self._sums.get(each.name)
            if known and known.reason != each.reason:
                known = known._replace(reason=NO_USE)
            self._sums[each.name] = _plus(known, each.steps_used, each.steps) if known else each
            self._missed_on[each.name].append(rank)
            if not each.steps_used:
                self._never_on[each.name].append(rank)

    def split(self) -> tuple[tuple[UnusedParameter, ...], tuple[PartlyUsed, ...]]:
        """Returns the profile's `unused_parameters`, with steps summed, and its `partly_used`."""
        everywhere, partly = [], []
        trees = [(set(names), ranks) for names, ranks in self._ranks_with.items()]
        for name, parameter in self._sums.items():
            missed, never = set(self._missed_on[name]), set(self._never_on[name])
            module = name.rpartition(".")[0]
            holders = missed.union(*(ranks for names, ranks in trees if module in names))
            if never and never != holders:
                used_on, unused_on = (tuple(sorted(each)) for each in (holders - never, never))
                partly.append(PartlyUsed(name, parameter.size, used_on, unused_on))
            else:
                steps = sum(self._steps[rank] for rank in holders - missed)
                everywhere.append(_plus(parameter, steps, steps))
        return tuple(everywhere), tuple(partly)


def _plus(parameter: UnusedParameter, used: int, steps: int) -> UnusedParameter:
    used, steps = parameter.steps_used + used, parameter.steps + steps
    reason = SOME_STEPS if used else parameter.reason
    return parameter._replace(reason=reason, steps_used=used, steps=steps)

"""The running totals of a trace, by module, phase and region. Times are nanoseconds."""

import re
from dataclasses import dataclass, field

from flopsx.traces.reading.labels import Label
from flopsx.traces.reading.messages import CollectiveInfo

_AROUND_CLASS = re.compile(r"^FSDP(?=[A-Z])|_\d+$")  # FSDP2 gives a module a subclass of its own

Regions = tuple[str, ...]  # the innermost is the last


@dataclass(slots=True, eq=False)
class Module:
    """An instance of a module, under the module that called it."""

    type: str
    children: list["Module"] = field(default_factory=list)


@dataclass(slots=True, eq=False, kw_only=True)
class Totals:
    """`first_host` and `first_kernel` are the parts of the first step."""

    number: int
    calls: int = 0
    host: int = 0
    kernel: int | None = None
    busy: int | None = None
    first_calls: int = 0
    first_host: int = 0
    first_kernel: int = 0


@dataclass(slots=True, eq=False)
class Account(Totals):
    """A module's own work in one phase and set of regions. `host` includes that of its `rows`.

    `calls` are the module's. `idle` is the time for which this code kept the device waiting.
    """

    module: Module | None
    phase: str
    regions: Regions
    region_calls: int = 0
    idle: int = 0
    rows: dict[tuple[Label, int], "Row"] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Row(Totals):
    """The equal calls of one op."""

    account: Account
    label: Label
    is_on_device: bool
    longest: int = -1
    main_kernel: str = ""  # the symbol of its longest kernel


@dataclass(slots=True, eq=False)
class Call(Totals):
    """One call of a collective. `elements` is its largest buffer, whose dtype may come later."""

    account: Account
    message: CollectiveInfo
    elements: int | None = None


class Ledger:
    def __init__(self) -> None:
        self.top = Module("total")
        self.accounts: dict[tuple[Module | None, str, Regions], Account] = {}
        self.totals: list[Totals] = []  # accounts, rows and calls, by number
        self._modules: dict[str, dict[Module | None, Module]] = {}

    def module(self, name: str, caller: Module | None, is_in_backward: bool) -> Module:
        """Takes a name such as "Linear_3": a class, and the number of the instance.

        A module that several others call has a node under each. In a backward pass, and outside
        any module, the caller may not be the usual one, and the module's first node stands in.
        """
        by_caller = self._modules.setdefault(name, {})
        if caller not in by_caller and by_caller and (is_in_backward or caller is None):
            return next(iter(by_caller.values()))
        if caller not in by_caller:
            by_caller[caller] = Module(_AROUND_CLASS.sub("", name))
            (caller or self.top).children.append(by_caller[caller])
        return by_caller[caller]

    def knows(self, name: str) -> bool:
        return name in self._modules

    def account(self, module: Module | None, phase: str, regions: Regions) -> Account:
        if (found := self.accounts.get((module, phase, regions))) is None:
            found = Account(module, phase, regions, number=len(self.totals))
            self.totals.append(self.accounts.setdefault((module, phase, regions), found))
        return found

    def row(self, account: Account, label: Label, on_device: int) -> Row:
        if (found := account.rows.get((label, on_device))) is None:
            found = Row(account, label, bool(on_device), number=len(self.totals))
            self.totals.append(account.rows.setdefault((label, on_device), found))
        return found

    def call(self, account: Account, message: CollectiveInfo) -> Call:
        made = Call(account, message, number=len(self.totals), calls=1)
        self.totals.append(made)
        return made

    def end_first_step(self) -> None:
        for each in self.totals:
            each.first_calls, each.first_host = each.calls, each.host

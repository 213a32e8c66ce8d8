"""Counts a step's samples and tokens from its models' inputs. An ambiguous count is None."""

import contextlib
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flopsx.capture.modules.contents import parameters_of
from flopsx.capture.native import native

Work = tuple[int | None, int | None]  # samples and tokens

_UNKNOWN: Work = (None, None)
_MOST_CALLS = 4096  # in one step
_EMBEDDINGS = ("Embedding", "EmbeddingBag")
_INTEGERS = (torch.int64, torch.int32)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Model:
    """How to count a model's samples and tokens."""

    def __init__(self, module: nn.Module) -> None:
        self.takes_tokens = takes_tokens(module)
        layers = list(module.modules())
        self.is_batch_first = all(vars(each).get("batch_first") is not False for each in layers)
        first = next((each for each in layers if any(True for _ in each.parameters(False))), None)
        # With fewer dimensions, an input may be one sample.
        self.least_dimensions = (
            len(first.kernel_size) + 2 if isinstance(first, _CONVOLUTIONS) else 2
        )
        trained = [each for each in module.parameters() if each.requires_grad]
        self._parameter = weakref.ref(trained[-1]) if trained else lambda: None

    def gradient_stamp(self) -> object:
        """Return a value that changes with each backward pass."""
        parameter = self._parameter()
        gradient = None if parameter is None else parameter.grad
        return None if gradient is None else (id(gradient), gradient._version)


class _Call(NamedTuple):
    model: _Model
    work: Work
    stamp: object


class Batches:
    """Sums a model's calls if a backward pass lies between them. Several models must agree.

    A figure that is ambiguous in one step is unknown for all. With `from_trainer`, each call is
    known to be a batch of its own.
    """

    def __init__(self, from_trainer: bool) -> None:
        self._from_trainer = from_trainer
        self._models: dict[object, _Model] = {}
        self._calls: list[_Call] = []
        self._marked = 0
        self._is_ambiguous = [False, False]
        self._positions = 0
        self._attended: dict[torch.device, int | Tensor] = {}

    def add(
        self,
        key: object,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        is_observed: bool,
    ) -> None:
        """Count one call of the module that `key` identifies. No input makes this raise."""
        try:
            if len(self._calls) >= _MOST_CALLS:
                return self.give_up()
            model = self._models.get(key) or self._models.setdefault(key, _Model(module))
            if len(args) == 1 and isinstance(args[0], Mapping):
                kwargs = {**args[0], **kwargs}
                args = ()
            _, tokens = work = _work_of(model, args, kwargs)
            stamp = object() if self._from_trainer else model.gradient_stamp()
            self._calls.append(_Call(model, work, stamp))
            mask = kwargs.get("attention_mask")
            if is_observed and tokens and isinstance(mask, Tensor):
                native.call_muted(lambda: self._count_padding(mask, tokens))
        except Exception:
            self.give_up()

    def give_up(self, *, on_tokens: bool = True) -> None:
        self._is_ambiguous = [True, on_tokens or self._is_ambiguous[1]]

    def _count_padding(self, mask: Tensor, tokens: int | None) -> None:
        if mask.dim() != 2 or mask.numel() != tokens or mask.is_meta:
            return
        if mask.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        # On a device the sum stays there, since reading it would wait.
        count = mask.count_nonzero()
        attended = self._attended.get(mask.device, 0) + (int(count) if mask.is_cpu else count)
        self._attended[mask.device] = attended
        self._positions += mask.numel()

    def padding(self, may_wait: bool) -> tuple[int, int]:
        """Return the number of positions in attention masks, and how many of them were padding."""
        if not may_wait and any(each.type != "cpu" for each in self._attended):
            return 0, 0
        try:
            return self._positions, self._positions - sum(map(int, self._attended.values()))
        except RuntimeError:  # a device fault, which has its own caveat
            return 0, 0

    def mark(self) -> None:
        self._marked = len(self._calls)

    def take_marked(self) -> Work:
        calls, self._calls = self._calls[: self._marked], self._calls[self._marked :]
        self._marked = 0
        work = _sum_of(calls)
        if calls and None in work:
            pairs = zip(self._is_ambiguous, work, strict=True)
            self._is_ambiguous = [was or figure is None for was, figure in pairs]
        return work

    def of_open_step(self) -> Work:
        return _sum_of(self._calls)

    def totals(self, closed: Work, with_open_step: bool) -> Work:
        """Add the open step to the work of the steps before it."""
        last = self.of_open_step() if with_open_step else _UNKNOWN
        samples, tokens = (
            None if is_ambiguous or (a is None and b is None) else (a or 0) + (b or 0)
            for is_ambiguous, a, b in zip(self._is_ambiguous, closed, last, strict=True)
        )
        return samples, tokens


def _work_of(model: _Model, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Work:
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.ndim]
    if not tensors:
        return _UNKNOWN
    first, ids = tensors[0], kwargs.get("input_ids")
    if ids is None and model.takes_tokens and first.ndim == 2 and first.dtype in _INTEGERS:
        ids = first
    if isinstance(ids, Tensor):
        return ids.size(0) if ids.ndim == 2 and model.is_batch_first else None, ids.numel()
    size = first.size(0)
    is_batch = model.is_batch_first and all(each.size(0) == size for each in tensors)
    is_batch = is_batch and any(each.ndim >= model.least_dimensions for each in tensors)
    return size if is_batch else None, None


def _sum_of(calls: Sequence[_Call]) -> Work:
    if len(calls) == 1:
        return calls[0].work
    by_model: dict[_Model, list[_Call]] = {}
    for call in calls:
        earlier = by_model.setdefault(call.model, [])
        if earlier and earlier[-1].stamp == call.stamp:
            return _UNKNOWN  # two views of one batch, perhaps, or the steps of a recurrence
        earlier.append(call)
    samples, tokens = (
        _agreed(_total([call.work[figure] for call in each]) for each in by_model.values())
        for figure in (0, 1)
    )
    return samples, tokens


def _total(figures: list[int | None]) -> int | None:
    return None if None in figures else sum(filter(None, figures))


def _agreed(figures: Iterable[int | None]) -> int | None:
    known = set(figures) - {None}
    return known.pop() if len(known) == 1 else None


def takes_tokens(model: Any) -> bool:
    if input_name := getattr(model, "main_input_name", None):
        return bool(input_name == "input_ids")
    if isinstance(model, torch.fx.GraphModule):  # an exported one remembers its example
        example = next(
            (node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")), None
        )
        if isinstance(example, torch.Tensor):
            return example.dtype in (torch.int32, torch.int64)
    if isinstance(model, torch.jit.ScriptModule) and not any(True for _ in model.children()):
        with contextlib.suppress(AttributeError, IndexError):  # a frozen one has only its graph
            uses = list(model.graph.inputs())[1].uses()
            if any(use.user.kind().startswith("aten::embedding") for use in uses):
                return True
    first = next((module for module in model.modules() if parameters_of(module)), None)
    scripted_as = getattr(first, "original_name", None)
    return isinstance(first, nn.Embedding | nn.EmbeddingBag) or scripted_as in _EMBEDDINGS

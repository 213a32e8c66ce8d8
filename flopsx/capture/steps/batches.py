"""Counts a step's samples and tokens from its models' inputs. An ambiguous count is None."""

import contextlib
import inspect
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flopsx.capture.modules.contents import parameters_of
from flopsx.capture.native import native

SamplesAndTokens = tuple[int | None, int | None]
_Text = tuple[Tensor, Mapping[str, Any]]  # token ids, and the inputs that come with them

_UNKNOWN: SamplesAndTokens = (None, None)
_MOST_CALLS = 4096  # in one step
_EMBEDDINGS = ("Embedding", "EmbeddingBag")
_INTEGERS = (torch.int64, torch.int32)
# Inputs with these names are not the text, though they may be matrices of integers.
_NOT_TOKENS = re.compile(r"label|target|mask|position|type_ids|segment|^y$")
_NO_LABEL = -100
_BOUNDS_PADDING = 16
_MOST_TEXTS = 16  # in one call, such as an anchor, a positive and some negatives
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Model:
    """How to count a model's samples and tokens."""

    def __init__(self, module: nn.Module) -> None:
        self.takes_tokens = takes_tokens(module)
        self.input_names = _input_names(module)
        layers = list(module.modules())
        self.is_batch_first = all(vars(each).get("batch_first") is not False for each in layers)
        first = next((each for each in layers if any(True for _ in each.parameters(False))), None)
        # With fewer dimensions, an input may be one sample.
        self.least_dimensions = (
            len(first.kernel_size) + 2 if isinstance(first, _CONVOLUTIONS) else 2
        )
        # The last trained parameter's layer and name. torch cannot swap a weakly referenced tensor.
        trained = [
            (layer, name)
            for layer in layers
            for name, each in parameters_of(layer).items()
            if each is not None and each.requires_grad
        ]
        self._trained = (weakref.ref(trained[-1][0]), trained[-1][1]) if trained else None

    def gradient_stamp(self) -> object:
        """Return a value that changes with each backward pass."""
        if self._trained is None or (layer := self._trained[0]()) is None:
            return None
        parameter = parameters_of(layer).get(self._trained[1])
        gradient = None if parameter is None else parameter.grad
        return None if gradient is None else (id(gradient), gradient._version)


class _Call(NamedTuple):
    model: _Model
    work: SamplesAndTokens
    stamp: object
    is_batch: bool  # a trainer's batch, and not the inputs of a model


class Batches:
    """Sums a model's calls if a backward pass lies between them. Several models must agree.

    A figure that is ambiguous in one step is unknown for all. With `from_trainer`, the key None
    marks a batch of the trainer's. The models' calls then give only what the batches leave open.
    """

    def __init__(self, from_trainer: bool) -> None:
        self._from_trainer = from_trainer
        self._models: dict[object, _Model] = {}
        self._calls: list[_Call] = []
        self._marked = 0
        self._is_ambiguous = [False, False]
        self._positions = 0
        self._batch_count = 0
        self._batch_has_tokens = False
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
            is_batch = self._from_trainer and key is None
            if self._batch_has_tokens and not is_batch:
                return None
            model = self._models.get(key) or self._models.setdefault(key, _Model(module))
            if len(args) == 1 and isinstance(args[0], Mapping):
                kwargs = {**args[0], **kwargs}
                args = ()
            texts = _texts_of(model, args, kwargs, is_batch)
            work = _work_of(model, texts, (*args, *kwargs.values()))
            if is_batch:
                self._batch_count += 1
                self._batch_has_tokens = bool(texts)
            if texts or is_batch or not self._from_trainer:
                stamp = (self._batch_count, model.gradient_stamp())
                self._calls.append(_Call(model, work, stamp, is_batch))
            for ids, fields in texts if is_observed else ():
                if isinstance(mask := fields.get("attention_mask"), Tensor):
                    native.call_muted(partial(self._count_padding, mask, ids.numel()))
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

    def take_marked(self) -> SamplesAndTokens:
        calls, self._calls = self._calls[: self._marked], self._calls[self._marked :]
        self._marked = 0
        work = _sum_of(calls)
        if calls and None in work:
            pairs = zip(self._is_ambiguous, work, strict=True)
            self._is_ambiguous = [was or figure is None for was, figure in pairs]
        return work

    def of_open_step(self) -> SamplesAndTokens:
        return _sum_of(self._calls)

    def totals(self, closed: SamplesAndTokens, with_open_step: bool) -> SamplesAndTokens:
        """Add the open step to the work of the steps before it."""
        last = self.of_open_step() if with_open_step else _UNKNOWN
        samples, tokens = (
            None if is_ambiguous or (a is None and b is None) else (a or 0) + (b or 0)
            for is_ambiguous, a, b in zip(self._is_ambiguous, closed, last, strict=True)
        )
        return samples, tokens


def _input_names(module: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(module.forward).parameters)
    except (TypeError, ValueError):
        return []


def _texts_of(
    model: _Model, args: Sequence[Any], kwargs: Mapping[str, Any], is_batch: bool
) -> list[_Text]:
    """Find the token ids among the inputs. A loss may take several texts for each sample."""
    names = [] if is_batch else model.input_names
    named = {names[i] if i < len(names) else str(i): each for i, each in enumerate(args)}
    named |= kwargs
    if isinstance(ids := named.get("input_ids"), Tensor):
        return [(ids, named)]
    for value in () if is_batch else named.values():
        parts = value if isinstance(value, list | tuple) else [value]
        if 0 < len(parts) <= _MOST_TEXTS and all(map(_has_ids, parts)):
            return [(each["input_ids"], each) for each in parts]
    if not model.takes_tokens:
        return []
    inputs = [
        each
        for name, each in named.items()
        if isinstance(each, Tensor) and each.ndim >= 2 and not _NOT_TOKENS.search(str(name))
    ]
    found = [each for each in inputs if each.ndim == 2 and each.dtype in _INTEGERS]
    if not found or (args and found[0] is not inputs[0]):
        return []
    # A model's first argument is its input, but the fields of a batch have no order.
    is_clear = (args and not is_batch) or all(each.shape == found[0].shape for each in found)
    return [(found[0], named)] if is_clear else []


def _has_ids(value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("input_ids"), Tensor)


def _sequences_in(ids: Tensor, fields: Mapping[str, Any]) -> int | None:
    """Count the rows, or the sequences that are packed into them. A device is never read."""
    positions, mask, labels = (
        each if isinstance(each, Tensor) and each.shape == ids.shape else None
        for each in map(fields.get, ("position_ids", "attention_mask", "labels"))
    )
    rows = ids.size(0) if ids.ndim == 2 else None
    if rows and positions is not None and positions.is_cpu and ids.size(1) > 1:
        return rows + native.call_muted(lambda: _count_restarts(positions, mask, labels))
    if isinstance(bounds := fields.get("cu_seq_lens_q"), Tensor):
        if bounds.is_cpu:
            return len(set(native.call_muted(bounds.tolist))) - 1
        # TRL pads the bounds with empty sequences.
        return bounds.numel() - 1 if bounds.numel() % _BOUNDS_PADDING else None
    may_be_packed = rows == 1 and positions is not None and mask is None and ids.size(1) > 1
    return None if may_be_packed else rows


def _count_restarts(positions: Tensor, mask: Tensor | None, labels: Tensor | None) -> int:
    is_first = positions == positions.min()
    if not is_first[:, 1:].any():
        return 0
    # The end of a row is padding if its positions do not rise, or if it has no labels.
    is_text = ~is_first if labels is None else ~is_first & (labels != _NO_LABEL)
    restarts = (is_first & (is_text.flip(1).cumsum(1).flip(1) > 0))[:, 1:]
    if mask is not None:
        restarts &= mask[:, 1:].bool() & mask[:, :-1].bool()
    return int(restarts.count_nonzero())


def _work_of(model: _Model, texts: Sequence[_Text], inputs: Sequence[Any]) -> SamplesAndTokens:
    if texts:
        counts = {_sequences_in(*each) for each in texts}
        samples = counts.pop() if len(counts) == 1 and model.is_batch_first else None
        return samples, sum(ids.numel() for ids, _ in texts)
    tensors = [each for each in inputs if isinstance(each, Tensor) and each.ndim]
    if not tensors:
        return _UNKNOWN
    first = tensors[0]
    size = first.size(0)
    is_batch = model.is_batch_first and all(each.size(0) == size for each in tensors)
    is_batch = is_batch and any(each.ndim >= model.least_dimensions for each in tensors)
    return size if is_batch else None, None


def _sum_of(calls: Sequence[_Call]) -> SamplesAndTokens:
    batches = [each for each in calls if each.is_batch]
    samples, tokens = _sum_by_model([each for each in calls if not each.is_batch])
    if not batches:
        return samples, tokens
    given = [_total([each.work[figure] for each in batches]) for figure in (0, 1)]
    samples = samples if batches[0].model.is_batch_first else None
    return given[0] or samples, given[1] or tokens


def _sum_by_model(calls: Sequence[_Call]) -> SamplesAndTokens:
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

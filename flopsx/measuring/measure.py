"""Profiles a model in one call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from flopsx.capture import session
from flopsx.capture.modules.contents import tensors_in
from flopsx.capture.source import StepSource, check_model
from flopsx.facade import Profile, public
from flopsx.measuring.describing import describe_call
from flopsx.measuring.inputs import fresh_copies, function_of, inputs_of
from flopsx.measuring.restoring import Undo, clear_gradients, run_restored
from flopsx.options import Options, check_count, takes_options


@takes_options(
    without=("detail", "skip", "every", "unused_parameters", "log", "log_every", "hang_after")
)
def measure(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    input_shape: Sequence[int] | None = None,
    method: str | None = None,
    backward: bool = False,
    warmup: int = 1,
    repeat: int = 1,
    **options: Any,
) -> Profile:
    """Call `model(*args, **kwargs)` `warmup` times unobserved, then `repeat` times as steps.

    `input_shape` makes up a first argument, in place of `args`. `method` names a method to call
    instead; "generate" gets the regions "prefill" and "decode". With `backward`, the output's loss
    is differentiated, or else all of the output; without, the model runs under `no_grad`.
    `memory` follows allocations, and `timeline` keeps so many of the last steps for Perfetto.

    The model runs in the mode that it is in. Each call gets its own copy of the inputs, such as a
    key-value cache. The model's mode, buffers and gradients, and the random state, are restored.
    """
    check_model(model)
    check_count("warmup", warmup, least=0)
    check_count("repeat", repeat, least=1)
    session.require_idle()
    function = function_of(model, method)
    inputs = inputs_of(model, args, kwargs, input_shape)
    call = describe_call(model, method, *inputs, backward)

    source = StepSource(Options(skip=warmup, **options))
    if method == "generate":
        function = source.generating(function)

    def run(undo: Undo) -> None:
        undo.append(source.abort)
        torch.set_grad_enabled(backward)
        for _ in range(warmup + repeat):
            clear_gradients(model)
            call_args, call_kwargs = fresh_copies(inputs)
            source.start(model)
            output = function(*call_args, **call_kwargs)
            if backward:
                _differentiate(output, source)
            source.step()
            source.stop()
            del output, call_args, call_kwargs

    run_restored(model, run)
    return public(replace(source.result(), call=call))


def _differentiate(output: Any, source: StepSource) -> None:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(output, Mapping) and loss is None:
        output = list(output.values())
    elif loss is None and hasattr(output, "__dict__") and not isinstance(output, torch.Tensor):
        output = list(vars(output).values()) or output
    roots = [each for each in tensors_in(output if loss is None else loss) if each.requires_grad]
    if not roots:
        raise ValueError(
            "backward=True, but nothing that the model returned needs a gradient. Are all its "
            "parameters frozen, or does it run under no_grad?"
        )
    # The gradients take memory as real ones would, but filling them is not the model's work.
    gradients = [torch.empty_like(root) for root in roots]
    source.context.run_unprofiled(lambda: [each.fill_(1) for each in gradients])
    torch.autograd.backward(roots, gradients)

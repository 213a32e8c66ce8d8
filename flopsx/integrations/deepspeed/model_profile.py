"""DeepSpeed's `get_model_profile`: runs a model and returns its totals."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from flopsx.capture import session
from flopsx.capture.source import StepSource, check_model
from flopsx.facade import public
from flopsx.integrations.deepspeed.config import Config, OutputFile, check_settings
from flopsx.integrations.deepspeed.figures import check_ignored, figures_of
from flopsx.integrations.deepspeed.report import deliver, report
from flopsx.integrations.deepspeed.units import macs_to_string, number_to_string, params_to_string
from flopsx.measuring.inputs import fresh_copies, function_of, inputs_of
from flopsx.measuring.restoring import Undo, run_restored
from flopsx.options import Options, check_count


def get_model_profile(
    model: nn.Module,
    input_shape: Sequence[int] | None = None,
    args: Any = [],  # noqa: B006 (DeepSpeed's defaults; they are never written to)
    kwargs: Mapping[str, Any] = {},
    print_profile: bool = True,
    detailed: bool = True,
    module_depth: int = -1,
    top_modules: int = 1,
    warm_up: int = 1,
    as_string: bool = True,
    output_file: OutputFile = None,
    ignore_modules: Iterable[Any] | None = None,
    mode: str = "forward",
) -> tuple[str, str, str] | tuple[int, int, int]:
    """The FLOPs, MACs and parameters of one call in eval mode, after `warm_up` unobserved calls.

    `input_shape` makes up a tensor that takes the place of `args`. `mode="generate"` calls
    `model.generate`. The model's mode and buffers, and the random state, are left as they were.
    """
    check_model(model)
    check_count("warm_up", warm_up, least=0)
    check_settings(module_depth=module_depth, top_modules=top_modules, output_file=output_file)
    ignored = check_ignored("ignore_modules", ignore_modules)
    if mode not in ("forward", "generate"):
        raise ValueError(f'mode must be "forward" or "generate", not {mode!r}')
    function = function_of(model, mode)
    if input_shape is not None or args is None:
        args = ()
    inputs = inputs_of(model, args, kwargs, input_shape)
    if not any(inputs):
        raise ValueError("the model needs an input: pass input_shape, args or kwargs")
    session.require_idle()

    # Not measure(): its no_grad fuses encoder layers, and fails models that differentiate inside.
    source = StepSource(Options(skip=warm_up, unused_parameters="ignore"))

    def run(undo: Undo) -> None:
        undo.append(source.abort)
        with contextlib.suppress(NotImplementedError):  # an exported model keeps its one mode
            model.eval()
        for _ in range(warm_up + 1):
            call_args, call_kwargs = fresh_copies(inputs)
            source.start(model)
            function(*call_args, **call_kwargs)
            source.step()
            source.stop()

    run_restored(model, run)
    profile = public(source.result())
    root = figures_of(profile, model, ignored, all_work=True)
    if print_profile:
        config = Config(
            profile_step=warm_up,
            module_depth=module_depth,
            top_modules=top_modules,
            detailed=detailed,
        )
        deliver(report(profile, root, config), output_file)
    if as_string:
        return (
            number_to_string(root.flops),
            macs_to_string(root.macs),
            params_to_string(root.params),
        )
    return root.flops, root.macs, root.params

import contextlib
import pickle

import pytest
import torch
from torch import nn

import flopsx
from tests.cli.test_steps import found
from tests.helpers import Calls, linear

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from flopsx.integrations.transformers import FlopsxCallback  # noqa: E402


class Model(Calls):
    def forward(self, x, labels):
        return {"loss": self.inner(x).square().mean()}


class Logger(transformers.TrainerCallback):
    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


def train(folder, *callbacks):
    """Six steps of two batches of four, with an evaluation after every third."""
    torch.manual_seed(0)
    data = [{"x": torch.randn(8), "labels": 0} for _ in range(32)]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    logger = Logger()  # ahead of the others, as the trainer's own loggers are
    trainer = transformers.Trainer(
        Model(None, inner=linear()),
        arguments,
        train_dataset=data,
        eval_dataset=data,
        callbacks=[logger, *callbacks],
    )
    trainer.train()
    return trainer, [each for each in logger.logs if "loss" in each]


def test_rates_reach_the_loggers_and_reports_are_written(tmp_path):
    callback = FlopsxCallback(peaks="fp32=1G")
    trainer, logs = train(tmp_path, callback)
    assert len(logs) == 3
    profile = flopsx.load(tmp_path / "flopsx.json")
    assert profile == callback.profile
    assert (profile.steps, profile["inner"].forward.macs) == (5, 5 * 2 * 512)
    # The ratio of the rates is the products' share of the FLOPs, whatever the clock says. A step
    # has 4,096 FLOPs of products, and the trainer's own sums vary by a few from step to step.
    for log in logs:
        flops_a_step = 4096 * (log["flopsx/tflops"] * 1e12) / (log["flopsx/mfu"] * 1e9)
        assert flops_a_step == pytest.approx(profile.total.all_phases.flops / 5, abs=4)
    assert trainer.state.log_history[0]["flopsx/mfu"] == logs[0]["flopsx/mfu"]
    assert {log["flopsx/is_lower_bound"] for log in logs} == {0}
    assert "Findings" in (tmp_path / "flopsx.html").read_text()

    plain, plain_logs = train(tmp_path / "plain")
    assert torch.equal(plain.model.inner.weight, trainer.model.inner.weight)
    assert [each["loss"] for each in plain_logs] == [each["loss"] for each in logs]


def test_an_unknown_device_logs_no_mfu(tmp_path):
    _, logs = train(tmp_path, FlopsxCallback(every=4))
    assert all(each["flopsx/step_seconds"] > 0 for each in logs)
    names = [[name for name in each if name.endswith(("flops", "fu"))] for each in logs]
    assert names == [["flopsx/tflops"], [], ["flopsx/tflops"]]


def test_training_goes_on_when_profiling_cannot(tmp_path):
    with flopsx.profile(), pytest.warns(RuntimeWarning, match="already running"):
        trainer, _ = train(tmp_path, FlopsxCallback())
    assert trainer.state.global_step == 6


def test_what_a_later_callback_asks_for_or_does_itself_is_no_training(tmp_path):
    class Eager(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                control.should_evaluate = control.should_save = True
            elif state.global_step == 4:
                with torch.no_grad():
                    model.eval()(torch.ones(5, 8), None)

    callback = FlopsxCallback(skip=0)
    train(tmp_path, callback, Eager())
    profile = callback.profile
    assert (profile.steps, profile.total.forward.macs) == (6, 6 * 1024)
    assert profile["evaluation"].forward.macs == (3 * 32 + 5) * 128
    assert profile["saving"].calls == 1


def test_the_whole_run_and_its_work_are_known(tmp_path, monkeypatch):
    now, forward, steps = [0.0], Model.forward, []
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def timed(self, x, labels):
        now[0] += 1 if self.training else 10
        return forward(self, x, labels)

    monkeypatch.setattr(Model, "forward", timed)
    callback = FlopsxCallback(log=lambda _, step: steps.append(step), log_every=3, timeline=1)
    _, logs = train(tmp_path, callback)
    assert callback.profile.run == (6 * 2, 0, 2 * 4 * 10, 0, 0, 0, 0, 0)
    assert (callback.profile.samples, steps) == (5 * 8, [3, 6])
    assert [each["flopsx/samples_per_second"] for each in logs] == [4, 4, 4]
    assert (tmp_path / "flopsx.trace.json").exists()


def test_only_the_ranks_that_are_asked_for_are_profiled(tmp_path):
    callback = FlopsxCallback(ranks=[1])
    train(tmp_path, callback)
    assert (callback.profile, list(tmp_path.glob("flopsx*"))) == (None, [])
    with pytest.raises(TypeError, match='"all" or a list'):
        FlopsxCallback(ranks=1)


def trainer_of(folder, model, data, *callbacks, kind=transformers.Trainer, **options):
    """Four steps of one batch of four."""
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=4,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    return kind(model, arguments, train_dataset=data, callbacks=list(callbacks), **options)


ROWS = [{"x": torch.ones(8), "labels": 0}] * 16


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("method", ["get_batch_samples", "training_step", "compute_loss"])
def test_an_error_leaves_the_files_and_no_wrapper(tmp_path, method, error):
    def fail(self, *args, **kwargs):
        if self.state.global_step == 3:
            raise error("planted")
        return getattr(transformers.Trainer, method)(self, *args, **kwargs)

    kind = type("Failing", (transformers.Trainer,), {method: fail})
    before = [dict(vars(each)) for each in kind.__mro__]
    trainer = trainer_of(tmp_path, Model(None, inner=linear()), ROWS, FlopsxCallback(), kind=kind)
    with pytest.raises(error, match="planted") as kept:
        trainer.train()
    profile = flopsx.load(tmp_path / "flopsx.json")
    assert (profile.steps, profile.total.forward.macs, profile.samples) == (2, 2 * 512, 8)
    assert [dict(vars(each)) for each in kind.__mro__] == before
    flopsx.profile().start().stop()
    del kept


def test_an_error_in_a_subclasss_own_loop_leaves_the_files(tmp_path):
    class Looping(transformers.Trainer):
        def _inner_training_loop(self, args, **_):
            self.callback_handler.on_train_begin(args, self.state, self.control)
            for _ in range(3):
                self.callback_handler.on_step_begin(args, self.state, self.control)
                self.model(torch.ones(4, 8), None)
                self.callback_handler.on_step_end(args, self.state, self.control)
            raise KeyError

    model = Model(None, inner=linear())
    with contextlib.suppress(KeyError):
        trainer_of(tmp_path, model, ROWS, FlopsxCallback(), kind=Looping).train()
    assert flopsx.load(tmp_path / "flopsx.json").total.forward.macs == 2 * 512


def test_a_rollout_in_eval_mode_belongs_to_its_step(tmp_path):
    class Rolling(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            with torch.no_grad():
                model.eval()(torch.ones(10, 8), None)
            return super().training_step(model, inputs, *args)

    callback = FlopsxCallback()
    trainer_of(tmp_path, Model(None, inner=linear()), ROWS, callback, kind=Rolling).train()
    profile = callback.profile
    assert (profile.steps, profile.total.forward.macs, profile.samples) == (3, 3 * 14 * 128, 12)
    assert not profile.run.evaluation


def test_a_subclass_can_be_pickled_while_it_trains(tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")
    sent = []

    class Sending(transformers.Trainer):
        def training_step(self, *args):
            return super().training_step(*args)

    class Sender(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            sent.append(cloudpickle.dumps(Sending.training_step))

    model = Model(None, inner=linear())
    trainer_of(tmp_path, model, ROWS, FlopsxCallback(), Sender(), kind=Sending).train()
    assert [pickle.loads(each).__name__ for each in sent] == ["training_step"] * 4


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 2)

    def forward(self, labels=None, text=None, tags=None, input_ids=None, **_):
        return {"loss": self.embedding(input_ids if text is None else text).sum()}


def ones(length):
    return torch.ones(length, dtype=torch.long)


def padded(rows):
    positions = torch.tensor([[*range(6)] * len(rows) + [0] * 8])
    return {"input_ids": torch.ones_like(positions), "position_ids": positions}


flattening = transformers.DataCollatorWithFlattening


@pytest.mark.parametrize("has_callback", [True, False])
@pytest.mark.parametrize(
    ("row", "collator", "tokens"),
    [
        ({"labels": ones(3), "text": ones(20)}, None, 12 * 20),
        ({"text": ones(20), "labels": ones(3)}, None, 12 * 20),
        ({"tags": ones(3), "text": ones(20)}, None, None),
        ({"input_ids": [1] * 6}, flattening(), 12 * 6),
        ({"input_ids": [1] * 6}, flattening(position_ids_start=2), 12 * 6),
        (
            {"input_ids": [1] * 6},
            flattening(return_position_ids=False, return_flash_attn_kwargs=True),
            12 * 6,
        ),
        ({"input_ids": [1] * 6}, padded, 12 * 6 + 3 * 8),
    ],
)
def test_samples_and_tokens_of_a_batch(tmp_path, row, collator, tokens, has_callback):
    callbacks = [FlopsxCallback()] * has_callback
    train = trainer_of(tmp_path, Text(), [row] * 16, *callbacks, data_collator=collator).train
    profile = (train() and callbacks[0].profile) if has_callback else found(train, skip=1)
    assert (profile.samples, profile.tokens) == (12, tokens)

import pytest
import torch
from torch import nn

import flopsx
from tests.helpers import Calls, batch, linear
from tests.jobs.programs import python

TOO_MUCH = 2**50


def greedy():
    asks = Calls(lambda _, x: torch.empty(TOO_MUCH, dtype=torch.uint8))
    return nn.Sequential(linear(), nn.GELU(), asks)


def failed(model, **options):
    x = batch()
    with pytest.raises(RuntimeError) as plain:
        model(x)
    with (
        pytest.raises(RuntimeError) as seen,
        flopsx.profile(model, memory=True, **options) as profiler,
    ):
        model(x)
    assert (seen.type, str(seen.value)) == (plain.type, str(plain.value))
    return profiler.result()


def test_the_report_says_who_asked_and_who_held_the_rest(tmp_path):
    profile = failed(greedy())
    failure = profile.memory.out_of_memory
    assert (failure.module, failure.phase, failure.requested_bytes) == ("2", "forward", TOO_MUCH)
    assert (failure.by_kind["activations"], failure.holders) == (512, (("*", 1024), (None, 128)))
    assert profile.analysis.findings[0].text == (
        "Out of memory on cpu: 1.13 PB was asked for in layer 2 (forward). 1.15 kB was held: "
        "512 B parameters, 512 B activations, 128 B allocated before profiling. "
        "Largest holders: 1.02 kB in the numbered layers, "
        "128 B outside any module."
    )
    profile.save(tmp_path / "p.json")
    assert flopsx.load(tmp_path / "p.json") == profile


def test_in_a_step_that_is_not_observed():
    profile = failed(greedy(), skip=1)
    assert profile.memory.out_of_memory == failed(greedy()).memory.out_of_memory
    assert profile["1"].memory.at_peak_bytes == 4 * 16 * 4


@pytest.mark.parametrize("options", [{}, {"skip": 2}, {"every": 2}])
def test_in_a_backward_pass(options):
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.clone()

        @staticmethod
        def backward(_, gradient):
            torch.empty(sizes.pop(), dtype=torch.uint8)
            return gradient

    model = nn.Sequential(linear(), Calls(lambda _, x: Asks.apply(x)), nn.Tanh())
    sizes, profiler = [TOO_MUCH, 1], flopsx.profile(model, memory=True, **options)
    with profiler:
        model(batch()).sum().backward()
        profiler.step()
        with pytest.raises(RuntimeError, match="can't allocate memory"):
            model(batch()).sum().backward()
    failure = profiler.result().memory.out_of_memory
    assert (failure.module, failure.phase) == ("1", "backward")


@pytest.mark.parametrize("skip", [0, 1])
def test_in_an_optimizers_step(skip):
    class Greedy(torch.optim.SGD):
        def step(self):
            self.state[model.weight]["moment"] = torch.ones(16, 8)
            torch.empty(TOO_MUCH, dtype=torch.uint8)

    model = linear()
    optimizer = Greedy(model.parameters())
    with pytest.raises(RuntimeError), flopsx.profile(model, memory=True, skip=skip) as profiler:  # noqa: PT012
        model(batch()).sum().backward()
        optimizer.step()
    failure = profiler.result().memory.out_of_memory
    assert (failure.module, failure.phase) == (None, "optimizer")
    assert [failure.by_kind[kind] for kind in ("parameters", "gradients", "optimizer")] == [512] * 3


def test_an_error_that_no_allocator_reported():
    def fail(*_):
        raise torch.OutOfMemoryError("a library's own")

    failure = failed(nn.Sequential(linear(), Calls(fail))).memory.out_of_memory
    assert (failure.module, failure.requested_bytes) == ("1", None)


def test_flopsx_run_still_writes_its_files(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\nfrom torch import nn\n"
        "model = nn.Sequential(nn.Linear(4, 4), nn.Upsample(scale_factor=2**45))\n"
        "model(torch.ones(1, 1, 4))\n"
    )
    run = python(tmp_path, "-m", "flopsx", "run", "--memory", "--skip=1", "-o", "p.json", "job.py")
    assert run.returncode == 1
    assert "can't allocate memory" in run.stderr
    assert "563 TB was asked for in layer 1 (forward)." in run.stdout
    assert flopsx.load(tmp_path / "p.json").memory.by_kind["parameters"] == 80


class FailsLater(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.asks, self.sizes = linear(), greedy()[2], [0, 0]

    def forward(self, x):
        y = self.layer(x)
        self.sizes.pop() if self.sizes else self.asks(y)
        return {"loss": y.sum()}


def assert_files_name_the_module(folder, name):
    assert flopsx.load(folder / "flopsx.json").memory.out_of_memory.module == name
    assert f"1.13 PB was asked for in {name} (forward)" in (folder / "flopsx.txt").read_text()
    flopsx.profile().start().stop()


def test_the_callback_for_transformers_still_writes_its_files(tmp_path):
    from transformers import Trainer, TrainingArguments

    from flopsx.integrations.transformers import FlopsxCallback

    arguments = TrainingArguments(tmp_path, max_steps=5, use_cpu=True, report_to=[])
    data = [{"x": torch.ones(8)}] * 64
    trainer = Trainer(
        FailsLater(), arguments, train_dataset=data, callbacks=[FlopsxCallback(memory=True)]
    )
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        trainer.train()
    assert_files_name_the_module(tmp_path, "asks")


@pytest.mark.filterwarnings("ignore")
def test_the_callback_for_lightning_still_writes_its_files(tmp_path):
    import lightning

    from flopsx.integrations.lightning import FlopsxCallback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = FailsLater()

        def training_step(self, x):
            return self.net(x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    callbacks = [FlopsxCallback(tmp_path, memory=True)]
    trainer = lightning.Trainer(
        max_steps=5,
        accelerator="cpu",
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
    )
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        trainer.fit(Task(), torch.utils.data.DataLoader(torch.ones(8, 8)))
    assert_files_name_the_module(tmp_path, "net.asks")

import csv

import pytest
import torch

import flopsx
from tests.helpers import linear

lightning = pytest.importorskip("lightning.pytorch")
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

from flopsx.integrations.lightning import FlopsxCallback  # noqa: E402


class Model(lightning.LightningModule):
    def __init__(self, fails_at=None):
        super().__init__()
        self.inner = linear()
        self.fails_at = fails_at

    def training_step(self, x):
        if self.global_step == self.fails_at:
            raise KeyError("planted")
        return self.inner(x).square().mean()

    def validation_step(self, x):
        self.inner(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(folder, *callbacks, fails_at=None):
    """Two epochs of three steps, each of two batches of four."""
    torch.manual_seed(0)
    model = Model(fails_at)
    data = torch.utils.data.DataLoader(torch.randn(24, 8), batch_size=4)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        log_every_n_steps=2,
        logger=lightning.loggers.CSVLogger(folder, name="", version=""),
        callbacks=list(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, data, data)
    return model


def test_rates_reach_the_loggers_and_reports_are_written(tmp_path):
    model = train(tmp_path, FlopsxCallback(peaks={"float32": 1e9}))
    profile = flopsx.load(tmp_path / "flopsx.json")
    inner = profile["inner"]
    assert (profile.steps, inner.forward.macs, inner.backward.macs) == (5, 5120, 5120)
    assert profile.total.optimizer.flops > 0

    logs = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [each["step"] for each in logs] == ["1", "3", "5"]
    assert {float(each["flopsx/is_lower_bound"]) for each in logs} == {0}
    ratios = [float(each["flopsx/mfu"]) / float(each["flopsx/tflops"]) for each in logs]
    ratio = 2 * 2048 / 1e9 / (profile.total.all_phases.flops / 5 / 1e12)
    assert ratios == pytest.approx([ratio] * 3)
    assert torch.equal(train(tmp_path / "plain").inner.weight, model.inner.weight)


def test_the_profile_is_written_when_training_raises(tmp_path):
    with pytest.raises(KeyError, match="planted"):
        train(tmp_path, FlopsxCallback(tmp_path / "out", skip=0), fails_at=2)
    assert flopsx.load(tmp_path / "out/flopsx.json")["inner"].forward.macs == 2 * 1024


def test_validation_and_a_save_of_the_weights_alone_are_no_training(tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "on_save_checkpoint", lambda self, _: self.inner(torch.ones(99, 8)))
    saver = lightning.callbacks.ModelCheckpoint(every_n_train_steps=1, save_weights_only=True)
    callback = FlopsxCallback(skip=0)
    train(tmp_path, callback, saver)
    profile = callback.profile
    assert (profile.steps, profile.total.forward.macs) == (6, 6 * 1024)
    assert profile["evaluation"].forward.macs == 2 * 6 * 512
    assert profile["saving"].forward.macs == 6 * 99 * 128


def test_the_whole_run_and_its_work_are_known_and_each_rank_has_its_files(tmp_path, monkeypatch):
    now, training_step = [0.0], Model.training_step

    def elapse(seconds):
        now[0] += seconds

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr(Model, "training_step", lambda self, x: elapse(1) or training_step(self, x))
    monkeypatch.setattr(Model, "validation_step", lambda self, x: elapse(10))
    monkeypatch.setattr(Model, "on_save_checkpoint", lambda self, _: elapse(100))
    monkeypatch.setattr(
        "flopsx.capture.distributed.rank._rank_and_size_from_launcher", lambda: (0, 2)
    )
    train(tmp_path, FlopsxCallback(ranks="all"))
    profile = flopsx.load(tmp_path / "flopsx.rank0.json")
    assert (profile.run, profile.samples) == ((12, 0, 120, 200, 0, 0, 0, 0), 5 * 8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["lightning.pytorch", "pytorch_lightning"])
def test_both_packages_take_the_callback_and_a_rollout_belongs_to_its_step(tmp_path, name):
    package = pytest.importorskip(name)

    class Rolling(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding, self.inner = torch.nn.Embedding(9, 8), linear()

        def training_step(self, batch):
            _, text = batch
            with torch.no_grad():
                self.inner.eval()(torch.ones(10, 8))
            return self.inner.train()(self.embedding(text)).sum()

        configure_optimizers = Model.configure_optimizers

    callback = FlopsxCallback(tmp_path)
    rows = [(torch.ones(3, dtype=torch.long), torch.ones(5, dtype=torch.long))] * 8
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = package.Trainer(accelerator="cpu", max_epochs=1, callbacks=callback, **quiet)
    trainer.fit(Rolling(), torch.utils.data.DataLoader(rows, batch_size=2))
    profile = callback.profile
    assert (profile.steps, profile.total.forward.macs) == (3, 3 * (10 + 2 * 5) * 128)
    assert (profile.samples, profile.tokens) == (6, 30)


def test_the_callback_observes_a_share_of_a_long_run_and_times_all_of_it(tmp_path):
    callback = FlopsxCallback(tmp_path)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(4 * 101, 8), batch_size=4))
    profile = callback.profile
    assert 50 < profile.steps < 100 == profile.step_times.count + bool(profile.warm_up)
    assert profile["inner"].forward.macs == profile.steps * 512

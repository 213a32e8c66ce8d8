"""Runs the Python examples and the `flopsx` commands of the README and the docs."""

import gzip
import json
import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from flopsx.cli.main import main
from tests.helpers import ROOT
from tests.planning.jobs import CONFIGS
from tests.traces.written import one_product

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# What the examples take for granted that a reader has.
GIVEN = """
import collections, pathlib, torch, flopsx
from torch import nn
model = nn.Sequential(collections.OrderedDict(lm_head=nn.Linear(512, 512)))
batch = torch.ones(4, 512)
batches = [batch] * 3
optimizer = torch.optim.SGD(model.parameters())
profile = flopsx.measure(model, batch, backward=True)
"""
FOR_TRANSFORMERS = """
import transformers
config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=10)
model = transformers.GPT2LMHeadModel(config)
args = transformers.TrainingArguments("out", max_steps=3, report_to=[], use_cpu=True)
data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
"""
FOR_LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(512, 2)
    def training_step(self, batch):
        self.trainer.should_stop = self.current_epoch > 0
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
model, data = Model(), torch.utils.data.DataLoader(batch)
"""
FOR_ONE_RANK = """
import os
os.environ |= {"LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
meeting = pathlib.Path("meeting").absolute().as_uri()
torch.distributed.init_process_group("gloo", meeting, rank=0, world_size=1)
"""
# DeepSpeed would otherwise compile its shared-memory collectives, which only inference uses.
FOR_DEEPSPEED = "import deepspeed\ndeepspeed.ops.__compatible_ops__ = {}"
# Runs before an example that mentions the key.
SETUPS = {
    "pandas.": "import pandas",
    "transformers.Trainer": FOR_TRANSFORMERS,
    "lightning.Trainer": FOR_LIGHTNING,
    "deepspeed.initialize": FOR_DEEPSPEED + FOR_ONE_RANK,
    "torch.distributed.get_rank": FOR_ONE_RANK,
}
CONFIG = '{"train_batch_size": 4, "flops_profiler": {"enabled": true, "profile_step": 1}}'
GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
TRAIN = """
import torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(14):
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    # tests/jobs runs torchrun, with fewer ranks and on loopback.
    own = (line for line in lines if line.startswith("flopsx ") and "torchrun" not in line)
    return [shlex.split(line, comments=True) for line in own]


def run(arguments, folder, **variables):
    finished = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert finished.returncode == 0, finished.stdout[-2000:] + finished.stderr[-4000:]


def run_forked(code):
    """Runs a program in a process of its own, forked from one that has only imported torch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])  # every optimizer imports it
    process = context.Process(target=exec, args=(code, {"__name__": "__main__"}))
    process.start()
    process.join(600)
    status = process.exitcode
    process.kill()
    assert status == 0


@pytest.fixture(scope="module")
def given_files(tmp_path_factory):
    """The files that the commands take for granted."""
    folder = tmp_path_factory.mktemp("given")
    (folder / "train.py").write_text(TRAIN)
    # Transformers prefers a folder to the model of that name on the Hugging Face Hub.
    for name, config in {"DIR": CONFIGS["llama"], "openai-community/gpt2": GPT2}.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(config))
    run(["-m", "flopsx", "run", "-o", "old.json", "--skip", "2", "train.py"], folder)
    trace = one_product().text().encode()
    (folder / "trace.json.gz").write_bytes(gzip.compress(trace))
    for rank in "01":
        run(["-m", "flopsx", "run", "-o", "p.json", "train.py"], folder, RANK=rank, WORLD_SIZE="2")
    return folder


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    program = [GIVEN]
    for block in blocks(page, "python"):
        for key in (key for key in SETUPS if key in block):
            pytest.importorskip(key.partition(".")[0])
            program.append(SETUPS[key])
        program.append(block)
    (tmp_path / "ds_config.json").write_text(CONFIG)
    (tmp_path / "example.py").write_text("\n".join(program))
    monkeypatch.chdir(tmp_path)
    run_forked("import runpy; runpy.run_path('example.py', run_name='__main__')")


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p)], ids=lambda p: p.name)
def test_the_commands_run(page, given_files, tmp_path, monkeypatch):
    shutil.copytree(given_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for command in commands(page):
        if "p.rank*.json" in command:
            position = command.index("p.rank*.json")
            command[position : position + 1] = ["p.rank0.json", "p.rank1.json"]
        if command[1] == "run":
            run(["-m", *command], tmp_path)
        else:
            assert main(command[1:]) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles}

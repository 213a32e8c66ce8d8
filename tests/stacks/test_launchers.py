"""`flopsx run` on other people's launchers, and on a server with a client."""

import json
import signal
import socket
import time
import urllib.request

import pytest

import flopsx
from tests.jobs.programs import python, start
from tests.stacks.models import HEAD, llama, tokenizer

pytestmark = pytest.mark.stacks

RUN = ["-m", "flopsx", "run", "-o", "p.json", "-o", "p.txt"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
LOOP = """
import torch, torch.distributed as dist
from tests.stacks.models import llama
model, ids = llama(), torch.full((2, 6), 2)
{}
for _ in range(4):
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
"""
FSDP2 = """
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
fully_shard(model.model.layers[0]), fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters())
"""
ACCELERATE = """
import accelerate
optimizer = torch.optim.AdamW(model.parameters())
model, optimizer = accelerate.Accelerator(cpu=True).prepare(model, optimizer)
"""
DEEPSPEED = """
import deepspeed
deepspeed.init_distributed("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
"""
LIGHTNING = """
import time, lightning, torch
from flopsx.integrations.lightning import FlopsxCallback
from tests.stacks.lightning_job import Task

class Stuck(Task):
    def training_step(self, ids):
        if (self.global_rank, self.global_step) == (1, 3):
            time.sleep({seconds})
        return super().training_step(ids)

data = torch.utils.data.DataLoader(torch.ones(16, 5, dtype=torch.long), batch_size=2)
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, callbacks=[{callback}], **quiet
)
trainer.fit(Stuck(), data)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize(
    ("command", "set_up"),
    [
        ("torchrun --master-addr 127.0.0.1 --master-port {} --nproc-per-node 2", FSDP2),
        ("accelerate launch --multi_gpu --num_processes 2 --main_process_port {}", ACCELERATE),
        ("deepspeed --num_accelerators 2 --master_addr 127.0.0.1 --master_port {}", DEEPSPEED),
    ],
    ids=["torchrun with FSDP2", "accelerate", "deepspeed"],
)
def test_a_launcher_gives_one_report_of_both_ranks(command, set_up, tmp_path):
    (tmp_path / "job.py").write_text(LOOP.format(set_up))
    actual = python(tmp_path, *RUN, *command.format(free_port()).split(), "job.py", **LOOPBACK)
    assert actual.returncode == 0, actual.stderr
    profile = flopsx.load(tmp_path / "p.json")
    assert (profile.job.world_size, profile.steps, profile.tokens) == (2, 4, 2 * 4 * 12)
    assert profile["lm_head"].forward.macs == 2 * 4 * 12 * HEAD
    assert profile.total.params == sum(each.numel() for each in llama().parameters())
    assert [path.name for path in tmp_path.glob("*.json")] == ["p.json"]


def test_lightning_starts_its_own_second_rank(tmp_path):
    (tmp_path / "job.py").write_text(LIGHTNING.format(seconds=0, callback=""))
    actual = python(tmp_path, *RUN, "job.py", **LOOPBACK)
    assert actual.returncode == 0, actual.stderr
    profile = flopsx.load(tmp_path / "p.json")
    assert (profile.job.world_size, profile.steps) == (2, 4)
    assert profile["head"].forward.macs == 2 * 4 * 10 * 128


def test_the_callback_names_the_rank_that_hangs_without_a_launcher(tmp_path):
    program = LIGHTNING.format(seconds=600, callback="FlopsxCallback('.', hang_after=2)")
    (tmp_path / "job.py").write_text(program)
    with start(tmp_path, "job.py", **LOOPBACK) as job:
        said = next(line for line in job.stderr if line.startswith("flopsx: "))
    assert said.startswith("flopsx: Hang: rank 1 never arrived")
    hang = flopsx.load(tmp_path / "flopsx.json").hang
    assert (hang.line, hang.waiting_ranks, hang.collective) == (9, (0,), "all_reduce")


def test_a_server_with_a_client_is_inference_with_idle_time(tmp_path):
    pytest.importorskip("uvicorn")
    words, model = tokenizer(), llama()
    words.chat_template = "{% for each in messages %}{{ each.content }} {% endfor %}"
    model.generation_config.suppress_tokens = [1]  # so that each answer has all its tokens
    for each in (words, model):
        each.save_pretrained(tmp_path / "tiny")
    port = free_port()
    serve = ["transformers", "serve", "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    question = {"model": "tiny", "messages": [{"role": "user", "content": "w2 w3 w4"}]}
    body = json.dumps(question | {"max_tokens": 5}).encode()
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with start(tmp_path, *RUN, "--hang-after", "1", *serve) as job:
        next(line for line in job.stderr if "Uvicorn running" in line)
        for _ in range(4):
            assert json.load(client.open(request))["usage"]["completion_tokens"] == 5
            time.sleep(2)
        job.send_signal(signal.SIGTERM)
        assert "flopsx: Hang" not in job.communicate()[1]
    profile = flopsx.load(tmp_path / "p.json")
    assert (profile.steps, profile.tokens, profile.run.training) == (4 * 5, 4 * (3 + 4), 0)
    assert profile.run.idle >= 3 * 1.9
    assert profile.step_times.max < 1.5
    assert "stall" not in [each.kind for each in profile.analysis.findings]

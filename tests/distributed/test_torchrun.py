"""`torchrun -m flopsx run`, and then `flopsx merge`. tests/jobs has `flopsx run torchrun`."""

import pytest

import flopsx
from flopsx.cli.main import main
from tests.distributed.launch import torchrun

DYING = """
import os, torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters())
for step in range(5):
    if (step, dist.get_rank()) == (2, 1):
        os.kill(os.getpid(), 9)
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    arguments = ("--skip", 1, "-o", folder / "p.json", "examples/two_ranks.py")
    status, output = torchrun("-m", "flopsx", "run", *arguments)
    assert status == 0, output
    return sorted(folder.iterdir()), output


def test_each_rank_writes_its_own_file_and_only_the_first_prints(example):
    paths, output = example
    assert [path.name for path in paths] == ["p.rank0.json", "p.rank1.json"]
    assert output.count("The tables show") == output.count("on rank 0 of 2") == 1


def test_the_example_finds_its_straggler(example, capsys):
    merged = flopsx.merge(example[0])
    assert merged.total.params == 4 * (2 * 256 * 1024 + 1024 + 256)
    assert merged.total.local_params == merged.total.params // 2
    assert (
        merged.total.forward.macs == 2 * 4 * 64 * 4 * 2 * 256 * 1024
    )  # ranks, steps, rows, blocks
    # FSDP was imported after profiling began, and its prefetches still find their modules.
    assert {row.module for row in merged.collectives} == {"0", "1", "2", "3"}
    assert main(["merge", *map(str, example[0])]) == 0
    report = " ".join(capsys.readouterr().out.split())
    assert "Rank 1 is a straggler" in report
    assert "most of it in layer 2.1" in report


def test_a_rank_that_dies_hangs_nothing_and_the_other_keeps_its_profile(example, tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    status, output = torchrun(
        "-m", "flopsx", "run", "-o", tmp_path / "p.json", tmp_path / "dying.py"
    )
    assert status != 0
    assert "Rank 1 ended abruptly" in output
    survivor = flopsx.merge([tmp_path / "p.rank0.json"], partial=True)
    assert survivor[""].calls >= 2
    with pytest.raises(ValueError, match="different jobs"):
        flopsx.merge([tmp_path / "p.rank0.json", example[0][1]])

"""`flopsx run` on commands with several processes."""

import socket
import subprocess
import sys
import textwrap
import venv

import flopsx
from tests.jobs.programs import TRAINING, python, start

RUN = ["-m", "flopsx", "run", "-o", "p.json"]
RANK = """
import os, torch, torch.distributed as dist

def train(rank=None):
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", "file://" + os.path.abspath("store"), None, 2, rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 16, bias=False))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()

if __name__ == "__main__":
    train() if "RANK" in os.environ else torch.multiprocessing.spawn(train, nprocs=2)
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def assert_is_the_whole_job(profile):
    assert (profile.job.world_size, profile.steps, profile.hang) == (2, 3, None)
    assert profile.total.forward.macs == 2 * 3 * 512


def test_a_shell_that_starts_torchrun_gives_one_report_and_leaves_nothing(tmp_path):
    (tmp_path / "job.py").write_text(RANK)
    (temporary := tmp_path / "temporary").mkdir()
    torchrun = (
        f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --rdzv-backend=c10d "
        "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --rdzv-conf=is_host=1 job.py; exit 5"
    )
    with start(tmp_path, *RUN, "sh", "-c", torchrun, TMPDIR=str(temporary), **LOOPBACK) as job:
        output, errors = job.communicate()
        left = subprocess.run(["pgrep", "-g", str(job.pid)], capture_output=True, text=True)
    assert (job.returncode, output.count(" on 2 ranks"), left.stdout) == (5, 1, ""), errors
    assert list(temporary.glob("flopsx*")) == []
    assert [path.name for path in tmp_path.glob("*.json")] == ["p.json"]
    assert_is_the_whole_job(flopsx.load(tmp_path / "p.json"))


def test_spawned_ranks_are_merged(tmp_path):
    (tmp_path / "job.py").write_text(RANK)
    actual = python(tmp_path, *RUN, "job.py", **LOOPBACK)
    assert actual.returncode == 0, actual.stderr
    assert_is_the_whole_job(flopsx.load(tmp_path / "p.json"))


def test_on_two_nodes_each_launcher_writes_its_ranks_for_a_merge(tmp_path):
    (tmp_path / "job.py").write_text(RANK)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", **LOOPBACK}
    node = ["-m", "flopsx", "run", "-o", "p.json", "env", "LOCAL_WORLD_SIZE=1"]
    with start(tmp_path, *node, "RANK=1", sys.executable, "job.py", **job) as second:
        first = python(tmp_path, *node, "RANK=0", sys.executable, "job.py", **job)
        assert (first.returncode, second.wait(), second.stdout.read()) == (0, 0, "")
    assert_is_the_whole_job(flopsx.merge([tmp_path / f"p.rank{n}.json" for n in (0, 1)]))


def test_a_forked_worker_is_profiled_and_a_loader_s_workers_are_left_alone(tmp_path):
    program = """
        import multiprocessing, sys, torch

        class Transformed(torch.utils.data.Dataset):
            def __len__(self):
                return 12

            def __getitem__(self, index):
                x = torch.nn.Linear(8, 8)(torch.ones(8)).detach()
                return x, "flopsx" in sys.modules

        def serve():
            batches = list(torch.utils.data.DataLoader(Transformed(), 4, num_workers=1))
            assert not any(has_flopsx.any() for _, has_flopsx in batches)
            model = torch.nn.Linear(8, 16, bias=False)
            for x, _ in [*batches, *torch.utils.data.DataLoader(Transformed(), 4, num_workers=1)]:
                model(x)

        worker = multiprocessing.get_context("fork").Process(target=serve)
        worker.start()
        worker.join()
        sys.exit(worker.exitcode or "flopsx" in sys.modules)
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(program))
    actual = python(tmp_path, *RUN, "job.py")
    profile = flopsx.load(tmp_path / "p.json")
    assert (actual.returncode, profile.job, profile.total.forward.macs) == (0, None, 6 * 512)


def test_programs_in_a_row_are_separate_jobs(tmp_path):
    (tmp_path / "job.py").write_text(f"{TRAINING}work(int(sys.argv[1]))")
    (tmp_path / "all.sh").write_text(f"{sys.executable} job.py 2\n{sys.executable} job.py 5\n")
    actual = python(tmp_path, *RUN, "all.sh")
    assert "the command ran 2 jobs" in actual.stderr
    assert {flopsx.load(tmp_path / name).steps for name in ("p.json", "p.job2.json")} == {2, 5}


def test_another_environment_and_its_sitecustomize_run_as_usual(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (packages,) = (tmp_path / "other").glob("lib/python*/site-packages")
    (packages / "sitecustomize.py").write_text("print('its own')\nOWN = 1")
    program = "import sitecustomize, sys; print(sitecustomize.OWN, sys.path, input())"
    command = ["sh", "-c", f"echo typed | other/bin/python -c '{program}'"]
    with start(tmp_path, *RUN, *command) as job:
        output, errors = job.communicate()
    alone = python(tmp_path, "-c", f"import subprocess; subprocess.run({command!r})")
    assert (job.returncode, output) == (0, alone.stdout)
    assert output.startswith("its own\n1 ")
    assert errors.startswith("flopsx: there is no profile")


def test_a_command_that_does_not_exist_is_named(tmp_path):
    actual = python(tmp_path, *RUN, "no-such-command")
    assert (actual.returncode, "no-such-command" in actual.stderr) == (2, True)

import asyncio
import time

import pytest
import torch
from torch import nn

import flopsx
from tests.helpers import Calls, batch, linear, macs, observe


def test_a_region_has_the_work_inside_it_and_that_works_backward():
    model = nn.Sequential(linear())

    def run():
        with flopsx.region("loss"):
            loss = (model(batch()) @ torch.ones(16, 3)).sum()
        model(batch())
        loss.backward()

    profile = observe(run, model)
    assert (profile["loss"].calls, macs(profile["loss"])) == (1, (704, 704, 0))
    assert macs(profile["loss"].own) == (192, 192, 0)
    assert macs(profile["0"]) == (1024, 512, 0)


def test_a_region_around_backward_has_that_work_once():
    model = linear()

    def run():
        with flopsx.region("step"):
            loss = model(batch()).sum()
            with flopsx.region("backward"):
                loss.backward()

    profile = observe(run, model)
    assert (macs(profile["step"]), macs(profile["backward"])) == ((512, 512, 0), (0, 512, 0))


def test_a_decorator_inside_a_module_leaves_the_module_its_work():
    @flopsx.region("power")
    def power(x, times):
        return power(x @ torch.ones(8, 8), times - 1) if times else x

    model = Calls(lambda _, x: power(x, 2))
    profile = observe(lambda: model(batch()), model)
    assert (profile["power"].calls, profile["power"].forward.macs) == (3, 512)
    assert profile[""].own.forward.macs == 512
    assert power.__name__ == "power"


def test_a_region_has_its_wall_time_and_survives_an_exception():
    def run():
        with pytest.raises(ZeroDivisionError), flopsx.region("data"):  # noqa: PT012
            time.sleep(0.02)
            raise ZeroDivisionError
        linear()(batch())

    data = observe(run)["data"]
    assert (data.forward.host_seconds >= 0.02, data.forward.macs) == (True, 0)


def test_a_region_around_the_loop_survives_skipped_steps():
    model = linear()
    with flopsx.profile(model, skip=1, every=2) as profiler, flopsx.region("epoch"):
        for _ in range(5):
            model(batch())
            profiler.step()
    assert profiler.result()["epoch"].forward.macs == 2 * 512


def test_a_region_may_begin_and_end_in_different_profiles():
    region = flopsx.region("long")
    with flopsx.profile():
        region.__enter__()
    with flopsx.profile() as profiler, flopsx.region("short"):
        region.__exit__(None, None, None)
        linear()(batch())
    assert [(node.name, node.forward.macs) for node in profiler.result().regions] == [
        ("short", 512)
    ]


def test_a_region_can_declare_the_cost_of_an_unseen_kernel():
    def forward(_, x):
        with flopsx.region("kernel", macs=1000, bytes=64):
            return x + 1

    model = Calls(forward)
    profile = observe(lambda: [model(torch.ones(4)) for _ in range(2)], model)
    assert (profile[""].forward.macs, profile[""].forward.flops) == (2000, 4008)
    assert profile["kernel"].forward.flops == 4008
    (op,) = (op for op in profile.ops if op.name == "region::kernel")
    assert (op.calls, op.bytes, profile.uncounted) == (2, 128, ())


def test_bad_regions_are_refused():
    with pytest.raises(TypeError, match=r'@flopsx.region\("name"\)'):
        flopsx.region(print)
    with pytest.raises(ValueError, match="must not be empty"):
        flopsx.region("")
    with pytest.raises(ValueError, match="macs must lie between"):
        flopsx.region("kernel", macs=-1)
    with pytest.raises(ValueError, match="two for each"):
        flopsx.region("kernel", macs=10, flops=10)
    with pytest.raises(TypeError, match="between its yields"):
        flopsx.region("loader")(lambda: (yield))


class OtherLoop(asyncio.AbstractEventLoop):
    """Like uvloop, it runs its callbacks without asyncio's handles."""

    def __init__(self):
        self.ready = []

    def get_debug(self):
        return False

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return asyncio.Task(coroutine, loop=self)

    def call_soon(self, callback, *args, context):
        self.ready.append((context, callback, args))

    def run(self, coroutine):
        asyncio._set_running_loop(self)
        try:
            task = self.create_task(coroutine)
            while self.ready:
                context, callback, args = self.ready.pop(0)
                context.run(callback, *args)
            task.result()
        finally:
            asyncio._set_running_loop(None)


@pytest.mark.parametrize("run", [asyncio.run, OtherLoop().run], ids=["asyncio", "other"])
@pytest.mark.parametrize("region", [flopsx.region, torch.profiler.record_function])
def test_regions_follow_their_tasks(region, run):
    model, original = linear(), asyncio.Handle._run

    async def work(calls):
        for _ in range(calls):
            await asyncio.sleep(0)
            model(batch())

    async def request(name, calls):
        with region(name):
            await work(calls)

    async def serve():
        with region("all"):
            await asyncio.gather(request("short", 1), request("long", 4), work(2))
        await work(8)

    profile = observe(lambda: run(serve()), model)
    found = {each.name: (each.calls, each.forward.macs / 512) for each in profile.regions}
    assert found == {"all": (1, 7), "short": (1, 1), "long": (1, 4)}
    assert (profile[""].calls, asyncio.Handle._run) == (15, original)


def test_a_decorated_coroutine_declares_its_cost_once_and_has_no_time_while_suspended():
    @flopsx.region("request", macs=1000)
    async def request(seconds):
        await asyncio.sleep(seconds)
        return batch() @ torch.ones(8, 16)

    async def serve():
        assert len(await asyncio.gather(request(0.3), request(0.2))) == 2

    profile = observe(lambda: asyncio.run(serve()))
    assert (profile["request"].calls, profile["request"].forward.macs) == (2, 2 * (1000 + 512))
    assert profile["request"].forward.host_seconds < 0.2


def test_a_task_that_outlives_the_region_that_started_it_leaves_that_region():
    model = linear()

    async def worker():
        model(batch())
        await asyncio.sleep(0.01)
        model(batch())

    async def serve():
        with flopsx.region("request"):
            task = asyncio.create_task(worker())
            await asyncio.sleep(0)
        await task

    with flopsx.profile(model) as profiler, flopsx.region("server"):
        asyncio.run(serve())
    assert [profiler.result()[name].forward.macs for name in ("request", "server")] == [512, 1024]

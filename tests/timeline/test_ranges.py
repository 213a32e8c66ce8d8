"""The ranges of `record_function`."""

import asyncio
import threading

import torch
from torch import nn
from torch.profiler import record_function

import flopsx
from tests.helpers import Calls, batch, linear, macs, observe
from tests.timeline.reading import paths, slices_of


def names(profile):
    return [each.name for each in profile.regions]


def test_a_range_is_a_region_with_the_backward_of_its_forward():
    def forward(self, x):
        with record_function("inner"):
            x = self.first(x)
        return self.second(x)

    model = Calls(forward, first=linear(), second=linear(16, 2))

    def step():
        for _ in range(2):
            with record_function("outer"):
                loss = model(batch()).sum()
            loss.backward()

    profile = observe(step, model, timeline=1)
    assert (macs(profile["inner"]), profile["inner"].calls) == ((1024, 1024, 0), 2)
    assert macs(profile["outer"]) == macs(profile[""]) == (1280, 1536, 0)
    path = ("outer", "forward", "Calls", "inner", "first", "aten::mm")
    assert paths(slices_of(profile), "op").count(path) == 2


def test_a_decorator_a_thread_and_a_region_share_one_name():
    class Net(nn.Linear):
        @record_function("work")
        def forward(self, x):
            return super().forward(x)

    model = Net(8, 16)

    def work():
        thread = threading.Thread(target=model, args=[batch()])
        thread.start()
        thread.join()
        flopsx.region("work")(linear())(batch())

    profile = observe(work)
    assert (names(profile), profile["work"].calls, profile["work"].forward.macs) == (
        ["work"],
        2,
        1024,
    )


def test_torchs_own_ranges_are_no_regions():
    model = nn.DataParallel(linear())
    optimizer = torch.optim.SGD(model.parameters())

    def epoch():
        for x in torch.utils.data.DataLoader([batch()]):
            model(x).sum().backward()
            optimizer.step()

    assert names(observe(epoch)) == []


def test_ranges_that_do_not_nest_take_their_own_work():
    model = linear()

    async def task(name, calls):
        with record_function(name):
            await asyncio.sleep(0)
            for _ in range(calls):
                model(batch())

    async def both():
        await asyncio.gather(task("first", 1), task("second", 2))
        model(batch())

    profile = observe(lambda: asyncio.run(both()), model)
    # "second" is open while "first" works, but in another task.
    assert [macs(profile[name])[0] // 512 for name in ("first", "second", "")] == [1, 2, 4]


def test_a_range_that_ends_within_a_module_does_not_end_the_module():
    waiting = record_function("waiting")

    def forward(self, x):
        waiting.__exit__(None, None, None)
        return x @ torch.empty(8, 16)

    model = nn.Sequential(Calls(forward))
    profile = observe(lambda: (waiting.__enter__(), model(batch())), model)
    assert (profile["0"].forward.macs, profile["waiting"].forward.macs) == (512, 0)


def test_one_around_the_loop_outlasts_the_skipped_steps():
    model = linear()
    with flopsx.profile(model, skip=1, every=2) as profiler, record_function("loop"):
        for _ in range(5):
            model(batch())
            profiler.step()
    assert profiler.result()["loop"].forward.macs == 2 * 512


def test_names_without_end_do_not_grow_the_profile():
    def ranges(name_of, count):
        for index in range(count):
            with record_function(name_of(index)):
                pass

    numbered = observe(lambda: ranges("request {}".format, 500))
    assert names(numbered) == [*(f"request {index}" for index in range(100)), "request #"]
    assert (numbered["request #"].calls, numbered.caveats[0].count) == (400, 400)
    unlike = observe(lambda: ranges(lambda index: chr(0x4E00 + index), 1200))
    assert (len(unlike.regions), unlike.caveats[0].count) == (1000, 200)


def test_torchs_profiler_still_sees_a_range_and_a_stopped_profile_does_not():
    with (
        flopsx.profile() as profiler,
        torch.profiler.profile() as theirs,
        record_function("both"),
    ):
        batch()
    with record_function("late"):
        pass
    assert names(profiler.result()) == ["both"]
    assert "both" in [event.name for event in theirs.events()]

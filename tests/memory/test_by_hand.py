"""Figures that are worked out by hand. A row of width 8 is 32 bytes, and a batch has 4 rows."""

import contextlib
import threading
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopsx
from tests.helpers import Calls, batch, linear
from tests.memory.allocator import bytes_by_kind, checked, follow

WEIGHT = 8 * 16 * 4
HIDDEN = 4 * 16 * 4
INPUT = OUTPUT = 4 * 8 * 4


def mlp(activation=None):
    return nn.Sequential(linear(), activation or nn.GELU(), linear(16, 8))


def activations(profile, *names):
    return [profile[name].memory.activation_bytes for name in names]


def trained(model, x=None, **options):
    x = batch() if x is None else x
    return follow(lambda: model(x).sum().backward(), model, **options)


def test_nothing_is_known_unless_asked_for():
    profile = flopsx.measure(mlp(), batch())
    assert profile.memory is profile.total.memory is profile["0"].memory is None
    with pytest.raises(TypeError, match="memory must be True or False, not 'no'"):
        flopsx.profile(memory="no")


@pytest.mark.parametrize("detail", ["op", "module"])
@pytest.mark.parametrize(
    ("activation", "kept"),
    [
        (nn.GELU(), [HIDDEN, HIDDEN]),  # keeps its input, and the next layer keeps its output
        (nn.ReLU(), [0, HIDDEN]),  # keeps its output
        (nn.ReLU(inplace=True), [HIDDEN, 0]),
        (Calls(lambda _, x: x.view(2, 2, 16)), [HIDDEN, 0]),
    ],
)
def test_activations_belong_to_the_module_that_allocated_them(activation, kept, detail):
    profile = trained(mlp(activation), steps=3, detail=detail)
    assert activations(profile, "0", "1", "2", "") == [*kept, 0, sum(kept)]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_peak_and_its_parts(device):
    with torch.device(device):
        model, x = nn.Sequential(linear(), nn.ReLU(), linear(16, 8)), batch()
        model.register_buffer("table", torch.ones(10))
    profile = flopsx.measure(model, x, memory=True)
    assert bytes_by_kind(checked(profile)) == {
        "parameters": 2 * WEIGHT,
        "buffers": 40,
        "temporaries": 2 * HIDDEN,
        "before": INPUT,
    }
    memory = profile.memory
    assert (memory.peak_module, memory.peak_phase, memory.device) == ("1", "forward", device)
    held = [profile[name].memory.at_peak_bytes for name in "012"]
    assert held == [WEIGHT + HIDDEN, HIDDEN, WEIGHT]


def test_on_the_meta_device_only_what_outlives_an_op_counts():
    def peak(device):
        with torch.device(device):
            model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.SiLU(), nn.Softmax(-1))
            x = torch.ones(512, 64)
        profile = checked(flopsx.measure(model, x, backward=True, memory=True))
        return profile.memory.peak_bytes, profile[""].memory.activation_bytes

    assert peak("meta") == pytest.approx(peak("cpu"), rel=0.01)


def test_fake_tensors_take_no_memory():
    model, x = linear().to("meta"), batch().to("meta")

    def run():
        model(x)
        with torch._subclasses.FakeTensorMode():
            torch.ones(1000) + 1

    assert follow(run, model).memory.peak_bytes == WEIGHT + INPUT + HIDDEN


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("warm", [True, False])
def test_gradients_and_optimizer_state_however_old(given, warm):
    model, x = mlp(), batch()
    model[2].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    if warm:
        step()
    profile = follow(step, model if given else None)
    state = 2 * WEIGHT + 4  # with the count of steps
    assert [
        (each.memory.gradient_bytes, each.memory.optimizer_bytes) for each in profile.modules
    ] == [*((WEIGHT, state), (WEIGHT, state), (0, 0), (0, 0))]
    assert profile.memory.peak_phase == "optimizer"
    assert (
        bytes_by_kind(profile).items()
        >= {"parameters": 2 * WEIGHT, "gradients": WEIGHT, "optimizer": state}.items()
    )


def test_an_optimizer_that_does_not_step_still_has_its_state():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(batch()).sum().backward()
    optimizer.step()
    assert bytes_by_kind(trained(model))["optimizer"] == 2 * WEIGHT


@pytest.mark.parametrize("given", [True, False])
def test_a_tied_weight_counts_once(given):
    model = nn.Sequential(linear(8, 8), linear(8, 8))
    model[1].weight = model[0].weight
    x = batch()
    profile = follow(lambda: model(x).sum().backward(), model if given else None)
    assert [each.memory.gradient_bytes for each in profile.modules] == [256] * 3
    assert bytes_by_kind(profile)["parameters"] == 256
    assert profile["0"].memory.at_peak_bytes >= 256


def test_parameters_that_are_views_of_one_buffer():
    model, flat = mlp(), torch.ones(300)
    model[0].weight = nn.Parameter(flat[:128].view(16, 8))
    model[2].weight = nn.Parameter(flat[128:256].view(8, 16))
    profile = follow(lambda: None, model)
    assert bytes_by_kind(profile) == {"parameters": 2 * WEIGHT, "before": 44 * 4}
    assert profile["2"].memory.at_peak_bytes == WEIGHT


def test_weights_that_torch_did_not_allocate():
    model = linear()
    model.weight = nn.Parameter(
        torch.frombuffer(bytearray(WEIGHT), dtype=torch.float32).view(16, 8)
    )
    assert bytes_by_kind(trained(model, steps=2))["parameters"] == WEIGHT


def test_mapped_weights_count_until_they_are_freed(tmp_path):
    model, x = linear(), batch().bfloat16()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    profile = follow(lambda: model.bfloat16()(x), model, steps=3, skip=1)
    assert bytes_by_kind(profile)["parameters"] == WEIGHT // 2
    assert profile.memory.peak_bytes == (WEIGHT + INPUT + HIDDEN) // 2


def test_earlier_inputs_count_once_wherever_they_are_in_the_arguments():
    model, x = Calls(lambda *_: None), batch()
    cache = types.SimpleNamespace(layers=[{"keys": torch.ones(100), "again": x[1:]}])
    assert bytes_by_kind(follow(lambda: model(x, cache), model, steps=3)) == {"before": INPUT + 400}
    measured = flopsx.measure(model, (x,), memory=True, repeat=3)
    assert (bytes_by_kind(measured), measured.memory.growth) == ({"before": INPUT}, None)


def test_inputs_that_torch_did_not_allocate_count_while_they_live():
    model = Calls(lambda *_: None)
    profile = follow(lambda: model(torch.frombuffer(bytearray(400), dtype=torch.uint8)), steps=9)
    assert profile.memory.peak_bytes == 400


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_count_whichever_process_made_them(workers):
    options = {"num_workers": 1, "multiprocessing_context": "fork"} if workers else {}
    loader, shared = torch.utils.data.DataLoader([torch.ones(1000)] * 60, 10, **options), []
    with flopsx.profile(memory=True) as profiler:
        for each in loader:
            shared.append(each.is_shared())
            profiler.step()
    # The next batch arrives while the loop still holds the last one.
    assert profiler.result().memory.peak_bytes == pytest.approx(2 * 40_000, abs=100)
    assert shared == [bool(workers)] * 6


def test_sparse_gradients():
    model = nn.Embedding(1000, 8, sparse=True)
    assert trained(model, torch.arange(4))[""].memory.gradient_bytes == 4 * 32 + 4 * 8


def test_autocasts_copies_of_weights_are_activations():
    model, x = mlp(), batch(grad=True)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).sum()
        loss.backward()

    halves = [OUTPUT + WEIGHT + HIDDEN, HIDDEN, WEIGHT]
    assert activations(follow(step, model), *"012") == [size // 2 for size in halves]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_keeps_only_its_input(reentrant):
    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant, preserve_rng_state=False)
        return x

    profile = trained(Calls(forward, blocks=nn.ModuleList([mlp(), mlp()])), batch(grad=True))
    assert activations(profile, "blocks.0.0", "blocks.0.2", "blocks.1", "") == [
        0,
        OUTPUT,
        0,
        OUTPUT,
    ]


def test_accumulation_adds_neither_activations_nor_gradients():
    model, x = mlp(), batch()
    profile = follow(lambda: [model(x).sum().backward() for _ in range(4)], model)
    assert (profile[""].memory.activation_bytes, profile[""].memory.gradient_bytes) == (
        2 * HIDDEN,
        2 * WEIGHT,
    )


def test_a_parent_has_its_largest_step_and_not_the_sum_of_its_childrens():
    model = Calls(
        lambda self, x, turn: self.experts[turn](x), experts=nn.ModuleList([mlp(), mlp()])
    )
    turns = [(torch.ones(4, 8), 0), (torch.ones(8, 8), 1)]

    def step():
        model(*turns.pop()).sum().backward()
        model.zero_grad()

    profile = follow(step, model, steps=2)
    assert activations(profile, "experts.0", "experts.1", "experts") == [
        2 * HIDDEN,
        4 * HIDDEN,
        4 * HIDDEN,
    ]
    assert profile["experts"].memory.gradient_bytes == 2 * WEIGHT


def test_a_cache_is_held_by_the_module_that_grew_it():
    def attend(self, x):
        self.cache = torch.cat([self.cache, x])

    model, x = (
        Calls(lambda self, x: self.attention(x), attention=Calls(attend, cache=torch.ones(0, 8))),
        batch(),
    )
    profile = follow(lambda: model(x), model, steps=5)
    assert profile["attention"].memory.at_peak_bytes == (5 + 4) * OUTPUT
    assert profile["attention"].memory.activation_bytes == 0


def test_a_storage_that_is_older_than_the_profile_is_resized():
    storage = torch.empty(0).untyped_storage()
    model = Calls(lambda _: (storage.resize_(4000), storage.resize_(0)))
    profile = follow(model, model, steps=2)
    assert (profile.memory.peak_bytes, profile.memory.peak_module) == (4000, "")


def test_blocks_are_allocated_and_freed_on_any_thread():
    model, x, kept = linear(), batch(), []

    def on_a_thread(function):
        thread = threading.Thread(target=function)
        thread.start()
        thread.join()

    def step():
        for _ in range(3):
            on_a_thread(lambda: kept.append(model(x)))
        on_a_thread(kept.clear)

    assert follow(step, model, steps=3)[""].memory.at_peak_bytes == WEIGHT + 3 * HIDDEN


def test_a_compiled_graph_keeps_what_it_saves():
    model = nn.Sequential(torch.compile(mlp(), backend="aot_eager"))
    x = batch()
    model(x).sum().backward()
    profile = trained(model, x)
    assert activations(profile, "0") == [2 * HIDDEN]
    assert profile["0.2"].memory.gradient_bytes == WEIGHT


@pytest.mark.parametrize("region", [contextlib.nullcontext, lambda: flopsx.region("decode")])
def test_a_cache_that_outlives_its_call_is_no_temporary(region):
    def attend(self, x, cache):
        cache = torch.cat([cache, self.layer(x)])
        return cache.exp().sum(), cache

    model, x = Calls(attend, layer=linear(8, 8)), batch()

    @torch.no_grad()
    def generate():
        caches = [torch.ones(0, 8)]
        for _ in range(5):
            output, cache = model(x, caches[-1])
            caches.append(cache)
            output.argmax()

    def step():
        with region():
            generate()

    held = bytes_by_kind(follow(step, model))
    assert (held["activations"], held["temporaries"]) == (15 * OUTPUT + 2 * 4, 5 * OUTPUT)


def test_state_from_before_its_module_was_met_is_still_that_modules():
    model, x = nn.Sequential(linear(), linear(16, 2)), batch()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    profile = follow(step, steps=3, skip=1)
    for figure in ("optimizer_bytes", "gradient_bytes"):
        assert [getattr(profile[name].memory, figure) for name in "01"] == [WEIGHT, 16 * 2 * 4]


def test_gradients_that_are_set_by_hand():
    model = linear()
    optimizer, rows = torch.optim.SGD(model.parameters()), iter(range(1, 9))

    def step():
        (model.weight.grad,) = torch.autograd.grad(model(batch()).sum(), model.weight)
        optimizer.step()
        torch.empty(next(rows), 1000)
        optimizer.zero_grad()

    profile = follow(step, model, steps=8)
    assert bytes_by_kind(profile)["gradients"] == profile[""].memory.gradient_bytes == WEIGHT


def test_a_buffer_that_is_replaced_after_some_steps():
    model, sizes = linear(), iter([1, 1, 1, 1, 1000, 1, 1])

    def step():
        if (size := next(sizes)) != len(model.table):
            model.table = torch.empty(size)
        model(batch())

    model.register_buffer("table", torch.empty(1))
    assert bytes_by_kind(follow(step, model, steps=7))["buffers"] >= 4000

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import flopsx
from tests.capture.internals import context_of
from tests.helpers import Calls, batch, linear, macs, observe, train


def names(profile):
    return [node.name for node in profile.modules]


def stack():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.heads["a"](x)

    layers = nn.ModuleList(nn.Sequential(linear(8, 8), nn.ReLU()) for _ in range(3))
    return Calls(forward, layers=layers, heads=nn.ModuleDict({"a": linear(), "b": linear()}))


@pytest.mark.parametrize("given", [True, False])
def test_the_tree_follows_named_modules(given):
    model = stack()
    profile = observe(lambda: model(batch()), model if given else None)
    assert [(node.name, node.type) for node in profile.modules] == [
        (name, type(module).__name__) for name, module in model.named_modules()
    ]
    assert [child.name for child in profile["layers.1"].children] == ["layers.1.0", "layers.1.1"]


def test_containers_sum_their_children():
    profile = train(stack(), batch(grad=True))
    assert macs(profile["layers"]) == (3 * 256, 6 * 256, 0)
    assert (profile["layers"].calls, profile["layers"].params) == (0, 192)
    assert profile["layers"].own.forward == flopsx.Cost()
    assert (profile["heads.b"].calls, macs(profile["heads.b"])) == (0, (0, 0, 0))


def test_a_shared_module_is_charged_to_the_parent_that_called_it():
    shared = linear(100, 100)
    model = nn.Sequential(*(nn.Sequential(nn.Sequential(shared)) for _ in range(3)))
    profile = train(model, torch.randn(1, 100))
    assert profile.total.forward.macs == 30_000
    assert [macs(profile[f"{index}.0.0"])[:2] for index in range(3)] == [
        (10_000, 10_000),
        (10_000, 20_000),
        (10_000, 20_000),
    ]
    assert [profile[name].params for name in ("", "0", "1", "2.0")] == [10_000] * 4


def test_a_module_repeated_in_one_container_has_one_node():
    model = nn.Sequential(*[linear(8, 8)] * 3)
    profile = observe(lambda: model(batch()), model)
    assert names(profile) == ["", "0"]
    assert (profile["0"].calls, profile["0"].forward.macs) == (3, 768)


def test_a_module_called_by_its_sibling_keeps_its_own_place():
    model = Calls(
        lambda self, x: self.user(self.tool, x), tool=linear(), user=Calls(lambda _, f, x: f(x))
    )
    profile = observe(lambda: model(batch()), model)
    assert (profile["tool"].forward.macs, profile["user"].forward.macs) == (512, 0)


def test_a_module_that_calls_itself_or_holds_its_parent():
    model = Calls(lambda self, x, n: self(self.fc(x), n - 1) if n else x, fc=linear(8, 8))
    model.fc.parent = model
    for given in (model, None):
        profile = observe(lambda: model(batch(), 3), given)
        assert [(node.calls, node.forward.macs) for node in profile.modules] == [(4, 768), (3, 768)]
        assert profile.total.params == 64


def test_several_models_are_named_by_their_classes():
    first, second, loss = nn.Sequential(linear()), nn.Sequential(linear(16, 2)), nn.MSELoss()
    profile = observe(lambda: loss(second(first(batch())), torch.zeros(4, 2)).backward())
    assert names(profile) == [
        "Sequential",
        "Sequential.0",
        "Sequential#2",
        "Sequential#2.0",
        "MSELoss",
    ]
    assert macs(profile["Sequential#2.0"]) == (128, 256, 0)
    assert profile.total.params == 160


def test_a_module_dict_names_several_models():
    student, teacher = linear(), linear()
    profiler = flopsx.profile(nn.ModuleDict({"student": student, "teacher": teacher}))
    with profiler:
        student(batch()), teacher(batch()), teacher(batch())
    assert [node.forward.macs for node in profiler.result().modules] == [1536, 512, 1024]


def test_a_loss_module_does_not_take_the_names_from_the_only_model():
    model, loss = nn.Sequential(linear()), nn.MSELoss()
    assert names(observe(lambda: loss(model(batch()), torch.zeros(4, 16)))) == ["", "0", "MSELoss"]


def test_a_part_called_before_its_model_is_found_in_it():
    model = nn.Sequential(linear())
    profile = observe(lambda: (model[0](batch()), model(batch())))
    assert [(node.name, node.calls) for node in profile.modules] == [("", 1), ("0", 2)]


def test_a_module_attached_mid_run_gets_its_name():
    model = nn.Sequential(linear())

    def run():
        model(batch())
        model.append(linear(16, 2))
        model(batch())

    profile = observe(run, model)
    assert (profile["1"].calls, profile["1"].forward.macs, profile[""].params) == (1, 128, 160)


def test_a_replaced_module_keeps_its_costs():
    model = nn.Sequential(linear())

    def run():
        model(batch())
        model[0] = nn.Sequential(linear(8, 2))
        model(batch())

    profile = observe(run, model)
    assert (profile["0"].forward.macs, profile["0#2"].forward.macs) == (64, 512)


def test_short_lived_modules_share_a_node_under_their_caller():
    model = Calls(lambda _, x: nn.Sequential(linear(), nn.Softmax(-1))(nn.ReLU()(x)))
    with flopsx.profile(model) as profiler:
        for _ in range(300):
            model(batch()).sum().backward()
    profile = profiler.result()
    assert names(profile) == ["", "<Sequential>", "<Sequential>.0", "<Sequential>.1"]
    assert (
        profile[""].own.forward.flops == 300 * 32
    )  # the ReLU holds nothing, so is like a function
    assert macs(profile["<Sequential>.0"]) == (300 * 512, 300 * 512, 0)


def test_a_helper_module_that_no_model_holds_is_part_of_each_caller():
    helper = nn.ReLU()
    model = nn.Sequential(*(Calls(lambda _, x: helper(x)) for _ in range(2)))
    profile = observe(lambda: model(batch()), model)
    assert [(node.calls, node.forward.flops) for node in profile.modules] == [
        (1, 64),
        (1, 32),
        (1, 32),
    ]


def test_a_model_that_died_is_still_reported():
    def run():
        nn.Sequential(linear())(batch())
        gc.collect()

    profile = observe(run)
    assert (profile["0"].params, profile["0"].forward.macs) == (128, 512)


def test_unequal_models_of_a_class_stay_apart_and_equal_ones_share_a_node():
    def run():
        for width in [*range(1, 11)] * 5:
            nn.Sequential(nn.Sequential(linear(8, width)), nn.ReLU())(batch())

    models = observe(run).total.children
    assert [(each.calls, each.params, each.forward.macs) for each in models] == [
        (5, 8 * width, 5 * 4 * 8 * width) for width in range(1, 11)
    ]


def test_a_layer_that_is_replaced_by_a_smaller_one_keeps_its_own_costs():
    model = nn.Sequential(linear())

    def run():
        model(batch())
        model[0] = linear(8, 2)
        model(batch())

    profile = observe(run, model)
    assert (profile["0"].forward.macs, profile["0#2"].forward.macs) == (64, 512)


def replica_of(module):
    """As `torch.nn.parallel.replicate` makes one, which needs GPUs."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, replica_of(child))
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    return replica


class DataParallel(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        replicas = [replica_of(self.module) for _ in range(2)]
        with ThreadPoolExecutor(2) as pool:
            return torch.cat(list(pool.map(lambda f, part: f(part), replicas, x.chunk(2))))


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("wrapped", [True, False])
def test_replicas_count_for_the_model_that_they_copy(given, wrapped):
    model = nn.Sequential(linear(), nn.Sequential(nn.ReLU(), linear(16, 2)))
    call = DataParallel(model) if wrapped else DataParallel(model).forward

    with flopsx.profile(model if given else None) as profiler:
        for _ in range(20):
            call(batch()).sum().backward()
    profile = profiler.result()
    assert names(profile) == ["", "0", "1", "1.0", "1.1"]
    assert (profile.total.params, profile.notes) == (160, ())
    assert (profile[""].calls, profile["1.1"].calls) == (20 if wrapped else 40, 40)
    assert macs(profile["1.1"]) == (20 * 128, 20 * 256, 0)
    assert len(context_of(profiler).sites.modules) < 40


def test_work_outside_any_module_is_the_totals_own():
    model = linear()
    profile = observe(lambda: (model(batch()) @ torch.ones(16, 3)).sum().backward(), model)
    assert macs(profile.total.own) == (192, 192, 0)
    assert macs(profile.total) == (704, 704, 0)
    assert profile.total.own.forward.host_seconds > 0


def test_python_threads_each_keep_their_own_stack():
    models = nn.ModuleList(nn.Sequential(linear(8, 8 * size), nn.Tanh()) for size in (1, 2, 3, 4))

    def work(model):
        for _ in range(200):
            model(batch(grad=True)).sum().backward()

    def run():
        threads = [threading.Thread(target=work, args=(model,)) for model in models]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    profile = observe(run, models)
    for index in range(4):
        expected = 200 * 256 * (index + 1)
        assert macs(profile[f"{index}.0"]) == (expected, 2 * expected, 0)
        assert profile[f"{index}.1"].calls == 200


def test_python_time_goes_to_the_module_that_spent_it():
    model = nn.Sequential(Calls(lambda _, x: time.sleep(0.05) or x), linear())
    profile = observe(lambda: model(batch()), model)
    assert 0.05 <= profile["0"].forward.host_seconds <= profile.wall_seconds


def test_every_way_of_calling_a_module_is_seen():
    class OwnCall(nn.Linear):
        def __call__(self, x):
            return super().__call__(x)

    model = OwnCall(8, 16)
    profile = observe(lambda: (model(batch()), model.__call__(batch())), model)
    assert (profile[""].calls, profile[""].forward.macs) == (2, 1024)


def test_detail_module_has_times_and_no_counts():
    model = nn.Sequential(linear())
    profile = observe(lambda: model(batch()).sum().backward(), model, detail="module")
    node = profile["0"]
    assert (node.calls, node.params, profile.ops) == (1, 128, ())
    assert (node.forward.macs, node.forward.flops, node.backward.bytes) == (None, None, None)
    assert min(node.forward.host_seconds, node.backward.host_seconds) > 0


def test_an_unknown_name_suggests_near_ones():
    model = stack()
    profile = observe(lambda: model(batch()), model)
    with pytest.raises(KeyError, match=r"Did you mean 'heads\.a'"):
        profile["head.a"]
    with pytest.raises(TypeError, match="indexed by module name"):
        profile[0]
    assert "layers.0" in profile
    assert "nothing" not in profile


def test_a_profile_is_immutable_and_has_flat_rows():
    profile = train(nn.Sequential(linear()), batch())
    with pytest.raises(AttributeError):
        profile.steps = 2
    with pytest.raises(AttributeError):
        profile["0"].forward.macs = 1
    row = profile.rows()[1]
    assert (row["name"], row["params"], row["backward_macs"]) == ("0", 128, 512)

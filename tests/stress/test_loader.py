"""Whatever is in a file, loading it gives a profile that every report can show, or a ValueError."""

import json
import os

import pytest

import flopsx
from tests.helpers import Calls, batch, linear, observe
from tests.result.samples import FORMAT_1

pytestmark = pytest.mark.soak
hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

seeded = hypothesis.settings(
    max_examples=5000 if os.environ.get("FLOPSX_STRESS") == "long" else 150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
SCALARS |= st.sampled_from([0, 1, 2, 10**59, 1e-59, 1e59, "", "forward", "cuda", "uncounted"])
VALUES = (
    SCALARS
    | st.lists(SCALARS, max_size=3)
    | st.dictionaries(st.text(max_size=4), SCALARS, max_size=2)
)


@pytest.fixture(scope="module", params=["format 1", "current format"])
def sample(request, tmp_path_factory):
    if request.param == "format 1":
        return FORMAT_1.read_bytes()
    path = tmp_path_factory.mktemp("sample") / "sample.json"
    flopsx.load(FORMAT_1).save(path)
    return path.read_bytes()


def load_and_show(content, folder):
    path = folder / "profile.json"
    path.write_bytes(content)
    try:
        profile = flopsx.load(path)
    except ValueError as error:
        assert str(path) in str(error)  # noqa: PT017
        return
    for view in ("tree", "module", "class", "op", "shape"):
        assert profile.report(by=view)
    assert str(flopsx.diff(profile, profile))
    for ending in ("html", "csv", "md", "speedscope.json", "json"):
        profile.save(folder / f"again.{ending}")
    assert flopsx.load(folder / "again.json") == profile


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@seeded
@hypothesis.given(st.data())
def test_changed_and_missing_values(tmp_path, sample, data):
    document = json.loads(sample)
    for _ in range(data.draw(st.integers(1, 3))):
        holder, key = data.draw(st.randoms()).choice(list(places(document)))
        if data.draw(st.integers(0, 4)):
            holder[key] = data.draw(VALUES)
        else:
            del holder[key]
    load_and_show(json.dumps(document).encode(), tmp_path)


def test_values_that_contradict_others(tmp_path):
    document = json.loads(FORMAT_1.read_bytes())
    for op in document["ops"]:
        op["masked_macs"] = 10**9
    load_and_show(json.dumps(document).encode(), tmp_path)
    document["regions"][0]["type"] = ""
    load_and_show(json.dumps(document).encode(), tmp_path)
    assert flopsx.load(tmp_path / "profile.json").regions[0].type == ""


@seeded
@hypothesis.given(st.data(), st.integers(0, 40), st.binary(max_size=6))
def test_changed_bytes(tmp_path, sample, data, length, replacement):
    start = data.draw(st.integers(0, len(sample)))
    load_and_show(sample[:start] + replacement + sample[start + length :], tmp_path)


@hypothesis.settings(seeded, max_examples=seeded.max_examples // 5)
@hypothesis.given(st.text(st.characters(exclude_characters="."), min_size=1, max_size=12))
def test_any_name_survives_saving(tmp_path, name):
    model = Calls(lambda self, x: self._modules[name](x))
    model._modules[name] = linear()
    profile = observe(flopsx.region(name + "!")(lambda: model(batch())), model)
    profile.save(tmp_path / "named.json")
    assert flopsx.load(tmp_path / "named.json")[name].forward.macs == 512
    load_and_show((tmp_path / "named.json").read_bytes(), tmp_path)

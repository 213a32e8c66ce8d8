"""The page in a headless browser."""

import itertools
import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import flopsx
from flopsx import units
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.op_groups import like_ops
from flopsx.reports.table.basis import on_basis
from flopsx.reports.table.columns import COLUMNS, on_one_clock
from flopsx.reports.table.selection import select
from flopsx.reports.table.view import GROUPINGS, View
from flopsx.result.steps import SlowStep, StepTimes, Stretch
from tests.helpers import batch, linear
from tests.reports.browser import IS_FIREFOX, tap
from tests.reports.pages import Decoder, box, decoder_profile, labels, picked, row, with_findings
from tests.result.samples import AWKWARD, FORMAT_1, awkwardly_named, retimed

PINNED = Path(__file__).parents[1] / "pinned" / "profiles"
SHOWN = """() => [...document.querySelectorAll("#rows .row")].map((row) => ({
    name: row.firstChild.title,
    cells: [...row.children].slice(1).map((cell) => cell.textContent),
}))"""


@pytest.fixture(scope="module")
def profile():
    return retimed(flopsx.load(FORMAT_1), lambda op: 9.0 if op.module == "second" else 1.0)


@pytest.fixture(scope="module")
def decoder():
    return decoder_profile()


def test_the_tree_sorts_searches_and_folds(show, profile):
    page = show(profile)
    assert labels(page) == ["Calls", "first", "second", "spare", "(outside any module)", "step"]
    page.click("#sort-time")
    assert labels(page)[:4] == ["Calls", "second", "first", "spare"]
    page.click("#sort-time")
    assert labels(page)[1:4] == ["spare", "first", "second"]
    page.click("#sort-time")
    page.click("#toggle-0")
    assert "first" not in labels(page)
    page.fill("#search", "SEC")
    assert labels(page) == ["Calls", "second"]


def test_phases_and_views_change_the_numbers(show, profile):
    page = show(profile, per="total")
    macs = page.locator("#rows .row").nth(1).get_by_role("cell").nth(3)
    assert macs.text_content() == "2.05k"
    page.select_option("#phase", "forward")
    assert macs.text_content() == "1.02k"
    page.select_option("#by", "op")
    assert labels(page)[0] == "aten::mm"


def test_the_page_formats_numbers_as_python_does(show, profile):
    page = show(profile)
    for name, values in {
        "count": [0, 999, 999.6, 1234, 99_960, 999_600, 124_439_808, 2.0**70],
        "duration": [0, 4e-7, 1.234e-5, 0.01234, 0.9996, 999.6, 3000, 86400],
        "percent": [0, 0.0004, 0.001, 0.1234, 1],
    }.items():
        shown = page.evaluate(f"(values) => values.map((value) => {name}(value))", values)
        assert [each.replace("µ", "u") for each in shown] == list(map(getattr(units, name), values))


def assert_rows_of_the_text(page, profile, view):
    wanted, hidden = select(on_basis(profile, view.per), view, compact=True)
    if hidden and view.by != "tree":
        assert page.text_content("#row-count").endswith(f" {hidden} small hidden"), view
    keys = page.evaluate("[...titles.children].slice(1).map((t) => t.firstChild.id.slice(5))")
    found = page.evaluate(SHOWN)
    assert page.text_content("#row-count").split()[0] == str(len(wanted)), view
    assert len(found) >= min(len(wanted), 12)
    for shown, each in zip(found, wanted, strict=False):
        assert shown["name"] == f"{each.name} {each.detail}", view
        for key, text in zip(keys, shown["cells"], strict=True):
            value = on_one_clock(COLUMNS[key], profile.total).value(each)
            # A figure that lies halfway may round either way.
            near = [value] if not value or key == "bound" else [value * 0.99999, value * 1.00001]
            texts = ["" if one is None else COLUMNS[key].show(one) for one in near]
            assert text.replace("µ", "u").lstrip("~") in texts, (view, each.name, key)


@pytest.mark.parametrize(
    "options",
    [
        {"by": "op", "name": "lm_head"},
        {"by": "class", "name": "self_attn"},
        {"name": "model.layers.[0-2].mlp"},
        {"by": "module", "depth": 1},
        {"min_share": 0, "fold": False, "sort": "flops", "phases": ("backward",)},
        {"by": "module", "min_share": 0.2, "sort": "memory", "phases": ("forward", "backward")},
        {"columns": "trainable_params,byte_rate,param_bytes"},
    ],
    ids=str,
)
def test_it_opens_on_the_rows_of_the_text(show, decoder, options):
    page = show(decoder, **options)
    assert labels(page)
    assert_rows_of_the_text(page, decoder, View(**options))
    if "columns" in options:
        titles = page.locator("#titles button").all_text_contents()
        assert titles == ["name", "trainable", "B/s", "weights"]


@pytest.mark.parametrize(
    "name",
    [
        "decoder",
        "gpu.rank1",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("meta", "times-only")),
    ],
)
def test_the_controls_lead_to_the_rows_of_the_text(show, decoder, name):
    profile = decoder if name == "decoder" else flopsx.load(PINNED / f"{name}.json")
    page = show(profile := profile.with_peaks("H100 SXM") if name == "meta" else profile)
    changes = [
        {},
        {"all": True, "sort": "name"},
        {"phase": "forward", "depth": 2, "sort": "params"},
        {"search": " LINEAR"},
        {"search": "layers.[!1-9]?.*"},
        {"search": "*[]m]"},
    ]
    usual = {"phase": "all phases", "all": False, "search": "", "sort": None, "depth": None}
    for by, change in itertools.product(GROUPINGS[:-1], changes):
        state = usual | change | {"by": by}
        page.evaluate("(state) => changeView(state)", state)
        phases = (state["phase"],) if "phase" in change else None
        least, fold = (0, False) if state["all"] else (None, True)
        view = View(by, state["depth"], state["sort"], state["search"] or None, least, fold, phases)
        assert_rows_of_the_text(page, profile, view)


def test_a_module_opens_onto_its_ops_and_an_op_onto_its_modules(show, decoder):
    page = show(decoder, name="lm_head", phases=("forward",))
    row(page, "lm_head").get_by_label("Open").click()
    assert row(page, "aten::mm").locator(".detail").text_content() == (
        "[64×32] [32×100] float32 forward"
    )
    assert "205k" in row(page, "aten::mm").text_content()  # 64 × 32 × 100 MACs
    page.fill("#search", "")
    assert "aten::add" not in labels(page)
    row(page, "model.layers.*").locator(".more").click()
    assert "aten::add" in labels(page)
    page.select_option("#by", "op")
    row(page, "aten::mm").get_by_label("Open").click()
    assert {"lm_head", "model.layers.*.self_attn.q_proj"} <= set(labels(page)[1:5])


def test_searching(show, decoder):
    page = show(decoder)
    row(page, "model.layers.*.mlp").get_by_label("Close").click()
    before = labels(page)
    for words in ("q_proj ", "layers.*.q_proj", "model.layers.*.self_attn.q_proj"):
        page.fill("#search", words)
        assert labels(page)[:6] == ["Decoder", "model", "layers", "0", "self_attn", "q_proj"]
    for words in ("Block", "*.layers.?"):
        page.fill("#search", words)
        row(page, "model.layers.1").get_by_label("Open").click()
        assert labels(page)[4:8] == ["1", "self_attn", "mlp", "post_attention_layernorm"]
    page.fill("#search", "*e" * 40 + "[")
    assert page.is_visible("#no-rows")
    page.fill("#search", "")
    assert labels(page) == before
    page.fill("#search", "aten::gelu")
    page.click("#try-ops")
    assert set(labels(page)) == {"aten::gelu", "aten::gelu_backward"}


def test_sorting_or_searching_goes_to_the_first_rows(show, decoder):
    page = show(decoder, min_share=0, fold=False)
    for act in (lambda: page.click("#sort-time"), lambda: page.fill("#search", "layers")):
        page.evaluate("table.scrollTop = 900")
        act()
        assert (page.evaluate("table.scrollTop"), labels(page)[0]) == (0, "Decoder")


def test_tab_goes_through_every_row_and_on_to_the_plots(show, decoder):
    page = show(decoder)
    page.click("#unfold")
    page.locator("#rows .row").first.focus()
    page.evaluate("met = []; addEventListener('focusin', (e) => met.push(e.target.ariaRowIndex))")
    for _ in decoder.modules:
        page.keyboard.press("Tab")
    last = len(decoder.modules) + 2  # the titles, and the work outside the modules
    assert page.evaluate("met") == [str(number) for number in range(3, last + 1)]
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "size"
    page.get_by_text("Skip to the plots").press("Enter")
    assert page.evaluate("document.activeElement.id") == "plots"


def test_keys_move_open_and_close_rows(show, decoder):
    page = show(decoder, depth=1)
    page.locator("#rows .row").first.focus()
    for key, label in [("ArrowDown", "model"), ("ArrowRight", "model"), ("ArrowRight", "embed")]:
        page.keyboard.press(key)
        assert picked(page) == [label]
    for key in ("ArrowLeft", "ArrowLeft", "ArrowDown", "Enter", "ArrowDown"):
        page.keyboard.press(key)
    assert (labels(page)[:3], picked(page)) == (["Decoder", "model", "lm_head"], ["aten::mm"])
    page.keyboard.press("Escape")
    assert picked(page) == []
    assert page.is_hidden("#details")


@pytest.mark.skipif(IS_FIREFOX, reason="Playwright loses a stock Firefox's page that is restored")
def test_back_returns_to_the_same_view_and_figures(show, decoder):
    page = show(decoder)
    for control, value in [("#phase", "backward"), ("#by", "module"), ("#size", "flops")]:
        page.select_option(control, value)
    page.fill("#search", "mlp")
    before = page.evaluate(SHOWN), page.text_content("#flame")
    page.goto("about:blank")
    page.go_back()
    values = [page.input_value(each) for each in ("#phase", "#by", "#size", "#search")]
    assert values == ["backward", "module", "flops", "mlp"]
    assert (page.evaluate(SHOWN), page.text_content("#flame")) == before
    assert show(decoder, by="class").input_value("#by") == "class"  # the file, written anew


@pytest.mark.parametrize(
    ("about", "by", "label", "name"),
    [
        ({"module": "model.layers.*.mlp"}, "tree", "mlp", "model.layers.*.mlp"),
        ({"module": "model.layers.11.mlp.1"}, "tree", "1", "model.layers.11.mlp.1"),
        ({"module": ""}, "tree", "Decoder", "Decoder"),
        (
            {"module": "lm_head", "op": "aten::mm", "shapes": ((64, 32), (32, 100))},
            *("tree", "aten::mm", "aten::mm in lm_head"),
        ),
        ({"kind": "spread", "op": "aten::gelu"}, "op", "aten::gelu", "aten::gelu"),
        ({"kind": "spread", "type": "LayerNorm"}, "class", "LayerNorm", "LayerNorm"),
        ({"kind": "outside"}, "tree", "(outside any module)", "(outside any module)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_finding_links_to_its_row(show, decoder, about, by, label, name):
    finding = Finding(**{"kind": "slowest", "share": 0.5, "text": "Slow."} | about)
    page = show(with_findings(decoder, finding), phone=True, by="shape", name="nothing")
    tap(page.locator("#findings a"))
    assert (page.input_value("#by"), picked(page)) == (by, [label])
    assert page.text_content("#picked b") == name
    line, details = (page.locator(each).bounding_box() for each in ("#rows :focus", "#details"))
    assert 0 <= line["y"] <= details["y"] - line["height"]


def test_the_flame_graph_is_in_proportion_and_zooms(show, profile):
    page = show(profile)
    whole = page.locator("#flame").bounding_box()["width"]
    first = page.locator("#flame > div", has_text="first")
    for size, share in [
        ("params", 128 / 163),
        ("flops", profile["first"].all_phases.flops / profile.total.all_phases.flops),
        ("time", profile["first"].all_phases.seconds / profile.total.all_phases.seconds),
    ]:
        page.select_option("#size", size)
        assert first.bounding_box()["width"] == pytest.approx(whole * share, abs=1)
    first.click()
    assert first.bounding_box()["width"] == pytest.approx(whole, abs=1)
    for control, value in [("#size", "flops"), ("#phase", "backward"), ("#phase", "optimizer")]:
        page.select_option(control, value)
        assert first.bounding_box()["width"] == pytest.approx(whole, abs=1)
    assert page.text_content("#flame-note") == "first has no FLOPs in optimizer."


def test_tied_weights_keep_the_flame_graph_to_scale(show, decoder):
    page = show(decoder, sort="params")
    whole = page.locator("#flame").bounding_box()["width"]
    assert box(page, "model").bounding_box()["width"] == pytest.approx(whole, abs=1)
    share = 3200 / decoder.total.params
    assert box(page, "model.embed").bounding_box()["width"] == pytest.approx(whole * share, abs=1)
    assert "Tied weights are drawn once" in page.text_content("#flame-note")
    assert "lm_head (3.20k)" in page.text_content("#flame-note")


def test_the_table_and_both_plots_follow_one_selection(show, decoder):
    page = show(decoder, depth=1)
    boxes = page.locator('#flame > [aria-selected="true"]')
    row(page, "lm_head").click()
    assert boxes.get_attribute("title").startswith("lm_head")
    points = page.locator("#points button").all_text_contents()
    assert len(points) == 3
    assert all("in lm_head" in text for text in points)
    assert 1 <= page.locator("#roofline circle:not(.faint)").count() <= 3

    box(page, "model.layers.*.self_attn").click()
    assert picked(page) == ["self_attn"]
    page.locator("#points button", has_text="q_proj (forward)").click()
    assert picked(page) == ["aten::mm"]
    assert boxes.get_attribute("title").startswith("aten::mm [64×32] [32×32] float32 forward")
    assert "MACs 786k" in page.text_content("#figures")  # 12 × 64 × 32 × 32
    assert "of its roof 25.0%" in page.text_content("#figures")

    row(page, "lm_head").click()  # it is beyond the zoom
    assert boxes.get_attribute("title").startswith("lm_head")


def test_keys_pick_boxes_and_points(show, decoder):
    page = show(decoder)
    for key in ("ArrowDown", "ArrowDown", "ArrowRight", "Enter"):
        page.press("#flame", key)
    assert page.text_content("#picked b") == "lm_head"
    assert box(page, "lm_head").bounding_box()["width"] == box(page, "all").bounding_box()["width"]
    page.press("#flame", "Backspace")
    assert page.text_content("#picked b") == "Decoder"
    met = set()
    total = int(page.text_content("#points-title").split()[0])
    page.press("#roofline", "Home")
    for _ in range(total):
        met.add(page.text_content("#picked b"))
        page.keyboard.press("ArrowRight")
    assert len(met) == total > 15


def test_taps_reach_every_point_and_no_dot_is_covered(show, decoder):
    page = show(decoder, phone=True, phases=("forward",))
    groups = [ops for ops in like_ops(decoder.ops) if ops[0].phase == "forward"]
    total = int(page.text_content("#points-title").split()[0])
    assert page.text_content("#roofline-note").startswith(f"{len(groups) - total} group")
    dots = page.locator("#roofline circle")
    places = dots.evaluate_all(
        "(all) => all.map((dot) => ['cx', 'cy', 'r'].map((name) => +dot.getAttribute(name)))"
    )
    assert all(math.dist(a[:2], b[:2]) > a[2] for a, b in itertools.combinations(places, 2))
    met = set()
    for dot in dots.all():
        tap(dot)
        while (name := page.text_content("#picked b")) not in met:
            met.add(name)
            tap(dot)
    assert len(met) == total > 5
    assert all(name.endswith("(forward)") for name in met)
    tap(box(page, "model"))
    assert page.text_content("#picked b") == "model"


@pytest.mark.parametrize("by", ["tree", "module", "shape"])
def test_a_phone_shows_each_name_whole_beside_its_time(show, decoder, by):
    page = show(decoder, phone=True, by=by, min_share=0, fold=False)
    width, window = page.evaluate("[document.documentElement.scrollWidth, innerWidth]")
    assert window == 390
    assert width <= 390 if IS_FIREFOX else width == 390  # Firefox's scroll bar takes room
    assert page.locator("#titles button").all_text_contents()[:2] == [
        "name",
        "time" + " ↓" * (by != "tree"),
    ]
    time = page.locator("#sort-time").bounding_box()
    assert time["x"] + time["width"] < 390
    fit = "(all) => all.every((n) => n.scrollWidth <= n.clientWidth && n.scrollHeight <= n.clientHeight)"  # noqa: E501
    assert page.locator("#rows .name").evaluate_all(fit)
    name = page.locator("#rows .name").first.bounding_box()
    tap(page.get_by_text("More columns"))
    assert page.evaluate("table.scrollLeft") > 50
    assert page.locator("#rows .name").first.bounding_box()["x"] == name["x"]
    assert page.locator("#roofline text").first.bounding_box()["height"] >= 12


def test_the_roofline_and_the_findings(show, profile):
    page = show(profile)
    assert page.locator("#roofline polyline").count() == 1
    assert "aten::mm on [4×8] [8×16] in first" in page.locator("#roofline").text_content()
    texts = [finding.text for finding in profile.analysis.findings]
    assert page.locator("#findings li").all_text_contents() == texts != []


@pytest.mark.skipif(IS_FIREFOX, reason="Playwright cannot set a stock Firefox's colour scheme")
def test_themes(show, profile):
    page = show(profile)
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(255, 255, 255)"
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) == "rgb(21, 24, 29)"
    page.click("#theme")
    assert page.evaluate(background) == "rgb(255, 255, 255)"


def test_kernels_that_are_too_short_for_events_are_bounds_off_the_roofline(show, decoder):
    timed = retimed(decoder, lambda op: 1e-6 * op.calls, waiting=0.5)
    ops = tuple(
        op._replace(launch_seconds=1e-5 * op.calls * (op.name == "aten::gelu")) for op in timed.ops
    )
    total = replace(timed.total, forward=replace(timed.total.forward, launch_seconds=12e-5))
    page = show(replace(timed, ops=ops, total=total), by="op", min_share=0, phases=("forward",))
    cells = {row["name"].strip(): row["cells"] for row in page.evaluate(SHOWN)}
    assert ">12.0µs" in cells["aten::gelu"]
    assert not any(">" in cell for cell in cells["aten::mm"])
    assert "too short for events to time" in page.text_content("#roofline-note")
    assert "gelu" not in page.text_content("#points")


def test_what_a_profile_lacks_is_left_out_and_explained(show, decoder):
    with torch.device("meta"):
        page = show(flopsx.measure(linear(), batch()))
    titles = page.locator("#titles button").all_text_contents()
    assert titles == ["name", "params", "calls", "MACs", "FLOPs", "traffic"]
    assert page.locator("#size option").all_text_contents() == ["by FLOPs", "by parameters"]
    assert page.locator(".key:visible, svg:visible").count() == 0
    assert "so there is no plot" in page.text_content("#roofline-note")

    page = show(replace(decoder, hardware=None))
    assert page.locator("#roofline-key .key").all_text_contents() == ["no bound found"]
    assert "No peak is known" in page.text_content("#roofline-note")
    assert "roof" not in page.text_content("#points").replace("q_proj", "")


def test_shared_time_is_marked(show, profile):
    ops = tuple(
        op._replace(shared_seconds=0.5) if op.module == "first" else op for op in profile.ops
    )
    page = show(retimed(replace(profile, ops=ops), lambda op: 1.0))
    assert "~" in row(page, "first").text_content()
    assert "~" not in row(page, "second").text_content()
    assert "~ marks" in page.text_content("#legend")


def test_predicted_time_is_never_called_time(show, tmp_path):
    profile = flopsx.load(PINNED / "meta.json").with_peaks("H100 SXM")
    page = show(profile, phone=True)
    titles = page.locator("#titles button").all_text_contents()
    assert titles == ["name", "predicted", "params", "calls", "MACs", "FLOPs", "traffic", "bound"]
    assert page.locator("#size option:checked").text_content() == "by predicted time"
    assert "predicted FLOP/s" in page.text_content("#roofline")
    assert "None was measured" in page.text_content("#legend")
    profile.save(tmp_path / "p.speedscope.json")
    graphs = json.loads((tmp_path / "p.speedscope.json").read_text())["profiles"]
    assert graphs[0]["name"] == "predicted time"


def test_the_chart_of_steps_marks_the_slowest(show, decoder):
    series = tuple(Stretch(4 * n, 4, 0.1, 0.09, 0.4 if n == 30 else 0.11) for n in range(40))
    times = StepTimes(160, 0.1, 0.11, 0.11, 0.4, 0.09, 0.1, 0.01, series=series)
    slow = SlowStep(120, 0.4, "model.layers.3.mlp", "forward", "module", 0.3)
    page = show(replace(decoder, step_times=times, slowest_steps=(slow,)), phone=True)
    mark, median = page.locator("#step-chart circle"), page.locator("#step-chart .median")
    x, y = (float(mark.get_attribute(name)) for name in ("cx", "cy"))
    left, right, level = (float(median.get_attribute(name)) for name in ("x1", "x2", "y1"))
    zero = float(page.locator("#step-chart line").first.get_attribute("y1"))
    assert (x - left) / (right - left) == pytest.approx(0.75, abs=0.01)
    assert (zero - y) / (zero - level) == pytest.approx(4)
    tap(mark)
    assert (page.text_content("#picked b"), picked(page)) == ("model.layers.3.mlp", ["mlp"])
    page.press("#step-chart", "ArrowRight")
    assert page.text_content("#step-note").startswith("Steps 124 to 127 took 90.0ms to 110ms")
    assert show(replace(decoder, step_times=None)).is_hidden("#steps")


@pytest.mark.parametrize("in_notebook", [False, True])
def test_names_stay_text(show, in_notebook):
    profile = retimed(awkwardly_named(), lambda op: 1.0)
    findings = [Finding("slowest", 0.5, name, name) for name in AWKWARD]
    frame = show(with_findings(profile, *findings), in_notebook).frames[-1]
    names = [name.replace("\x1b", "\\x1b") for name in AWKWARD]
    frame.locator("#rows .label").nth(4).wait_for()  # a frame gets its height after it has loaded
    assert labels(frame)[1:5] == names
    frame.select_option("#by", "class")
    for link, name in zip(frame.locator("#findings a").all(), names, strict=True):
        link.click()
        assert [frame.text_content("#picked b")] == picked(frame) == [name]
    assert frame.locator("img").count() == 0


def test_an_empty_profile_opens(show):
    with flopsx.profile() as profiler:
        pass
    assert "No op was" in show(profiler.result()).text_content("#roofline-note")


def test_ten_thousand_modules_make_few_elements(show):
    model = nn.Sequential(*(nn.Sequential(*(linear(8, 8) for _ in range(99))) for _ in range(100)))
    page = show(flopsx.measure(model, batch(), warmup=0))
    assert labels(page)[:3] == ["Sequential", "0..99 ×100", "0..98 ×99"]
    page.click("#unfold")
    assert page.text_content("#row-count").startswith("10,00")
    assert page.locator("*").count() < 3000
    page.evaluate("document.getElementById('table').scrollTop = 1e9")
    page.wait_for_selector("[title='99.98 Linear']")
    page.fill("#search", "73.41")
    assert labels(page) == ["Sequential", "73", "41"]


def test_speedscope_counts_tied_weights_once_and_has_the_memory(decoder, tmp_path):
    decoder.save(tmp_path / "p.speedscope.json")
    graphs = json.loads((tmp_path / "p.speedscope.json").read_text())["profiles"]
    totals = {each["name"]: sum(each["weights"]) for each in graphs}
    assert totals["parameters"] == sum(each.numel() for each in Decoder().parameters())
    assert totals["memory"] == decoder.memory.peak_bytes

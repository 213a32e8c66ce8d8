"""What the page does when the reader selects something, and its figures of jobs and plans."""

import re
import time
from dataclasses import replace

import pytest
import torch
from torch import nn

import flopsx
from flopsx.analysis.findings.finding import Finding
from flopsx.result.parts.hang import Hang
from flopsx.result.parts.lines import Line
from flopsx.result.parts.plan import Candidate, Plan, Search
from flopsx.result.ranks import Collective, Job, RankTime, Spread
from flopsx.result.steps import SlowStep, StepTimes, Stretch
from tests.helpers import Calls, batch, linear
from tests.reports.pages import box, decoder_profile, labels, picked, row, with_findings
from tests.result.samples import retimed

TOPS = """() => ["flame", "roofline", "points", "step-chart"].map(
    (id) => document.getElementById(id).getBoundingClientRect().top + scrollY)"""


@pytest.fixture(scope="module")
def decoder():
    """Its step 2 of 8 lost 0.3 s in the forward pass of one block's MLP."""
    series = tuple(Stretch(n, 1, *[0.4 if n == 2 else 0.1] * 3) for n in range(8))
    times = StepTimes(8, 0.1, 0.1, 0.4, 0.4, 0.1, 0.1375, 0.1, series=series)
    slow = SlowStep(2, 0.4, "model.layers.3.mlp", "forward", "module", 0.3)
    return replace(decoder_profile(), step_times=times, slowest_steps=(slow,))


def job_of(profile, seconds):
    times = tuple(map(RankTime, range(len(seconds)), seconds))
    ranked = sorted(times, key=lambda each: each.seconds)
    ends = ranked[0], ranked[(len(ranked) - 1) // 2], ranked[-1]
    spreads = tuple(Spread(name, len(times), *ends) for name in (None, "model.layers.11.self_attn"))
    job = Job(len(times), tuple(range(len(times))), spreads, (), (), times=times)
    sent = Collective(
        "reduce_scatter", "model.layers.3.self_attn", "backward", 2, 8, 10**9, 1.0, None
    )
    return replace(profile, job=job, collectives=(sent,))


def test_a_stall_selects_its_step_and_its_module(show, decoder):
    (stall,) = (each for each in decoder.analysis.findings if each.kind == "stall")
    page = show(with_findings(decoder, stall))
    page.click("#findings a")
    assert (page.text_content("#picked b"), picked(page)) == ("model.layers.3.mlp", ["mlp"])
    assert page.text_content("#step-note") == "Step 2 took 400ms."


def test_the_phase_follows_a_slow_step(show, decoder):
    page = show(decoder, phases=("backward",))
    page.click("#slowest button")
    assert (page.input_value("#phase"), picked(page)) == ("forward", ["mlp"])


def test_enter_selects_a_step(show, decoder):
    page = show(decoder)
    for key in ("Home", "ArrowRight", "Enter"):
        page.press("#step-chart", key)
    assert page.text_content("#picked") == "Step 1took 100ms"
    for key in ("ArrowRight", "Enter"):
        page.press("#step-chart", key)
    assert page.text_content("#picked b") == "model.layers.3.mlp"


def test_equal_steps_have_no_mark(show, decoder):
    slowest = tuple(SlowStep(index, 0.1 + index / 1000) for index in range(4))
    page = show(replace(decoder, slowest_steps=slowest))
    assert page.locator("#step-chart circle, #slowest button").count() == 0


def test_a_modules_own_code_has_a_row_and_a_box_and_counts_against_its_roof(show):
    def forward(self, x):
        time.sleep(0.05)
        return x @ x

    model = Calls(lambda self, x: self.sleeper(x), sleeper=Calls(forward))
    profile = flopsx.measure(model, torch.ones(64, 64)).with_peaks("float32=1G,bandwidth=1T")
    page, own = show(profile), profile["sleeper"].forward.seconds
    row(page, "sleeper").click()
    share = re.search(r"of its roof ([\d.]+)%", page.text_content("#figures"))[1]
    assert float(share) == pytest.approx(100 * 2 * 64**3 / 1e9 / own, abs=0.06)
    whole = page.locator("#flame").bounding_box()["width"]
    in_code = own - sum(op.seconds for op in profile.ops)
    expected = whole * in_code / profile.total.forward.seconds
    assert box(page, "own code of sleeper").bounding_box()["width"] == pytest.approx(
        expected, abs=1
    )
    box(page, "own code of sleeper").click()
    assert picked(page) == ["(own code)"]


def test_waiting_for_other_ranks_is_not_a_modules_own_code(show, decoder):
    wait = Collective("all_gather", "lm_head", "forward", 2, 1, 1024, 1e-4, None)
    page = show(replace(decoder, collectives=(wait,)), name="lm_head")
    row(page, "lm_head").get_by_label("Open").click()
    assert "100µs" in row(page, "communication of lm_head").text_content()
    assert "(own code)" not in labels(page)


@pytest.mark.parametrize("phone", [False, True])
def test_a_selection_moves_no_plot(show, decoder, phone):
    page = show(decoder, phone=phone, depth=1)
    before = page.evaluate(TOPS)
    for part in (
        row(page, "lm_head"),
        box(page, "model.layers.*.mlp"),
        page.locator("#points button").first,
        page.locator("#roofline circle").last,
        page.locator("#slowest button"),
    ):
        part.click()
        assert page.evaluate(TOPS) == pytest.approx(before, abs=1)


def test_a_view_without_the_sorted_column_is_sorted_by_time(show, decoder):
    page = show(decoder)
    page.click("#sort-params")
    page.select_option("#by", "op")
    assert page.text_content("[aria-sort='descending']") == "time ↓"
    assert labels(page)[0] == "aten::mm"


def test_the_roofline_lists_by_share_and_for_one_layer(show, decoder):
    page = show(decoder)
    page.select_option("#order", "roof")
    texts = page.locator("#points button > :last-child").all_text_contents()
    shares = [float(re.search(r"[\d.]+", text)[0]) for text in texts]
    assert shares == sorted(shares)
    assert shares[0] < 25

    page.select_option("#phase", "forward")
    one = page.locator("#points button", has_text="q_proj")
    for narrow in (lambda: page.fill("#search", "layers.3.self_attn"), box(page, "all").click):
        narrow()
        # 64 × 32 × 32 MACs at a quarter of 10 GFLOP/s.
        assert re.search(
            r"model\.layers\.3\.self_attn\.q_proj \(forward\)52\.4µs", one.text_content()
        )
    page.fill("#search", "")
    page.check("#all")
    row(page, "model.layers.0.self_attn").click()
    assert re.search(r"layers\.0\.self_attn\.q_proj \(forward\)52\.4µs", one.text_content())


@pytest.mark.parametrize("part", ["#findings a", "#points button >> nth=1", "#rows .row >> nth=1"])
def test_escape_returns_to_where_the_selection_was_made(show, decoder, part):
    page = show(with_findings(decoder, Finding("slowest", 0.5, "Slow.", "lm_head")))
    before = page.locator(part).first
    name = before.text_content()
    before.click()
    page.focus("#unpick")
    page.keyboard.press("Escape")
    assert page.is_hidden("#details")
    assert page.evaluate("document.activeElement.textContent") == name


def test_a_reload_and_a_link_show_the_same(show, decoder):
    def state():
        controls = [page.input_value(each) for each in ("#phase", "#by", "#search")]
        return controls, labels(page), picked(page), page.text_content("#details")

    page = show(decoder)
    page.select_option("#phase", "backward")
    page.select_option("#by", "module")
    page.click("#sort-flops")
    page.fill("#search", "mlp")
    page.locator("#rows .row").nth(2).click()
    before, link = state(), page.url
    assert before[2]
    page.reload()
    assert state() == before
    page.goto("about:blank")
    page.goto(link)
    assert state() == before
    page.goto("about:blank")
    page.goto(re.sub(r"(by|sort|nodes)=[^&]*", r"\1=9999999.1.1e9<b>", link))
    assert (page.input_value("#by"), picked(page)) == ("tree", [])


def test_any_ancestor_of_a_zoom_is_one_click_away(show, decoder):
    page = show(decoder)
    box(page, "model.layers.*.mlp").click()
    path = page.locator("#zoom button")
    assert path.all_text_contents() == ["all", "Decoder", "model", "layers", "0..11 ×12", "mlp"]
    path.nth(2).click()
    assert path.all_text_contents() == ["all", "Decoder", "model"]


def test_the_legend_explains_every_column_of_memory(show, decoder):
    legend = show(decoder).text_content("#legend").lower()
    assert all(word in legend for word in ("activations", "gradients", "optimizer state"))


def test_numbered_top_level_blocks_have_a_name(show):
    model = nn.Sequential(*(linear(8, 8) for _ in range(4)))
    profile = retimed(flopsx.measure(model, batch()), lambda op: 1.0)
    page = show(with_findings(profile, Finding("slowest", 0.5, "Slow.", "*")), by="module")
    assert labels(page)[0] == "numbered layers ×4"
    page.click("#findings a")
    assert page.text_content("#picked b") == "numbered layers"


def test_the_first_screen_compares_ranks_that_hardly_differ(show, decoder):
    page = show(job_of(decoder, [0.100, 0.104]))
    assert "slowest rank (1) works 104ms a step and the fastest (0) 100ms" in page.inner_text(
        "header"
    )
    assert page.locator("#rank-map div").all_text_contents() == ["0: 100ms", "1: 104ms"]
    assert page.locator("#rank-map").bounding_box()["y"] < 720


@pytest.mark.parametrize("phone", [False, True])
def test_a_straggler_stands_out_among_1024_ranks(show, decoder, phone):
    page = show(job_of(decoder, [0.1 + 0.05 * (rank == 777) for rank in range(1024)]), phone=phone)
    whole, cell = (page.locator(each).bounding_box() for each in ("#rank-map", "#rank-777"))
    assert whole["height"] < 450
    assert min(cell["width"], cell["height"]) >= 8
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    colour = "(cell) => getComputedStyle(cell).backgroundColor"
    colours = [page.locator(f"#rank-{rank}").evaluate(colour) for rank in (0, 776, 777)]
    assert colours[0] == colours[1] != colours[2]
    assert page.text_content("#rank-note").startswith("Rank 777 works 150ms a step, 50% longer")
    page.press("#rank-map", "ArrowRight")
    assert page.text_content("#rank-note").startswith("Rank 778 works 100ms")


def test_a_phone_reaches_every_column_of_the_ranks_tables(show, decoder):
    page = show(job_of(decoder, [0.1, 0.2]), phone=True)
    is_on_top = """(cell) => {
        const { right, top, height } = cell.getBoundingClientRect();
        return document.elementFromPoint(right - 6, top + height / 2) === cell;
    }"""
    cells = page.locator(".listing tr:last-child td").all()
    assert len(cells) == 10
    for cell in cells:
        cell.evaluate("(cell) => cell.scrollIntoView({ block: 'center', inline: 'end' })")
        assert cell.evaluate(is_on_top)


def test_lines_have_a_table_which_comes_first_if_asked_for(show, decoder):
    lines = (Line("/job/<b>train.py", 12, "collate", None, 0.25, 3),)
    for view, is_first in (({}, False), ({"by": "line"}, True)):
        page = show(replace(decoder, lines=lines), **view)
        listing = page.locator("section", has_text="Source lines")
        cells = ["<b>train.py:12", "collate() outside any module", "250ms", "3"]
        assert listing.locator("td").all_text_contents() == cells
        assert (
            listing.bounding_box()["y"] < page.locator("#table").bounding_box()["y"]
        ) == is_first


def test_a_hang_is_the_title(show, decoder):
    hang = Hang(seconds=90.0, cause="loading", rank=1, ranks=(1,), waiting_ranks=(0,))
    page = show(replace(decoder, hang=hang))
    assert page.text_content(".hang h1 span").startswith("Hang: rank 1 is stuck in its data loader")


def test_a_searchs_layouts_come_before_the_costs(show):
    layouts = (Candidate("--train --tp 2", 1.5, 10**10), Candidate("--train --pp 2", 2.5, 10**9))
    plan = Plan("training", 1, gpus=2, search=Search("H100 SXM", 4, 9, layouts))
    with torch.device("meta"):
        page = show(replace(flopsx.measure(linear(), batch()), plan=plan))
    listing = page.locator("section", has_text="Layouts that fit")
    assert listing.locator("td").all_text_contents()[:3] == ["--tp 2", "1.50s", "10 GB"]
    assert listing.bounding_box()["y"] < page.locator("#table").bounding_box()["y"]

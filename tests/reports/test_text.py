import io

import pytest
import torch
from rich.cells import cell_len
from torch import nn

import flopsx
from flopsx import units
from flopsx.reports.formats import console, terminal
from tests.helpers import batch, linear, observe, run_python, train
from tests.result.samples import FORMAT_1


@pytest.fixture(scope="module")
def eighty_layers():
    blocks = (nn.Sequential(linear(64, 64), nn.Identity()) for _ in range(80))
    with torch.device("meta"):
        return train(nn.Sequential(*blocks), torch.ones(1000, 64, requires_grad=True))


def line_with(text, label):
    (line,) = (line for line in text.splitlines() if label in line)
    return line.split()


def test_repeated_blocks_are_folded_into_their_sum(eighty_layers):
    text = str(eighty_layers)
    assert len(text.splitlines()) < 25
    assert line_with(text, "0..79 ×80")[-5:] == ["328k", "328M", "655M", "655M", "1.31G"]
    assert line_with(text, "params") == ["module", "params", *["MACs", "FLOPs"] * 2]


def test_small_nodes_are_hidden_until_asked_for(eighty_layers):
    assert "Identity" not in str(eighty_layers)
    assert "80 small or deep modules hidden" in " ".join(str(eighty_layers).split())
    assert eighty_layers.report(min_share=0, fold=False).count("Identity") == 80
    assert "Linear" not in eighty_layers.report(depth=1)


def test_unlike_blocks_are_not_folded():
    model = nn.Sequential(linear(8, 4), linear(4, 5), linear(5, 6))
    assert "×3" not in flopsx.measure(model, batch()).report(min_share=0)


def test_other_phases_can_be_chosen(eighty_layers):
    assert "rec" in eighty_layers.report(phases=["recompute"]).split()
    with pytest.raises(ValueError, match="must be among"):
        eighty_layers.report(phases=["sideways"])


def test_any_name_fits_80_columns_as_plain_text():
    inner = linear()
    for _ in range(30):
        inner = nn.Sequential(inner)
    model = nn.ModuleDict({"[bold]\x1b[2J\n" + "層" * 80: inner})

    def run():
        with flopsx.region("[red]:smile:"):
            inner(batch()).sum().backward()

    text = str(observe(run, model))
    assert max(map(cell_len, text.splitlines())) <= 80
    assert "[bold]\\x1b[2J\\n" in text
    assert "region [red]:smile:" in text


def test_an_empty_profile_prints():
    assert str(observe(lambda: None)).startswith("flopsx: 1 step")


def test_units_keep_three_digits():
    counts = {0: "0", 999: "999", 1000: "1.00k", 99_960: "100k", 999_600: "1.00M", 2**70: "1.18Z"}
    assert {value: units.count(value) for value in counts} == counts
    times = {4e-8: "40.0ns", 0.01234: "12.3ms", 0.9996: "1.00s", 3000: "50min", 86400: "24.0h"}
    assert {value: units.duration(value) for value in times} == times


def test_a_stream_that_cannot_encode_a_character_gets_its_escape():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    console.show("0..2 ×3", stream)
    assert stream.buffer.getvalue() == b"0..2 \\xd73\n"


def test_results_and_reports_do_not_import_torch():
    run = run_python(
        "import sys, flopsx, flopsx.reports.formats.text; print('torch' in sys.modules)"
    )
    assert run.stdout == "False\n"


def test_no_report_touches_the_random_generator(tmp_path):
    run = run_python(
        f"""
        import random, sys
        before = random.getstate()
        import flopsx
        print(any(name.startswith("flopsx.reports") for name in sys.modules))
        profile = flopsx.load({str(FORMAT_1)!r})
        str(profile), str(flopsx.diff(profile, profile)), profile._repr_html_()
        for suffix in ("json", "csv", "md", "speedscope.json"):
            profile.save({str(tmp_path)!r} + "/p." + suffix)
        import flopsx.cli.verbs
        print(random.getstate() == before, "rich" in sys.modules)
        """
    )
    assert run.stdout.split() == ["False", "True", "False"]


def test_lines_break_at_spaces_and_count_wide_characters_twice():
    assert terminal.wrapped("one two three", 7) == ["one two", "three"]
    assert terminal.wrapped("a 層層層層層 b", 5) == ["a", "層層", "層層", "層 b"]
    assert list(terminal.numbered([f"In {'a' * 78}.{'b' * 70} and more, for long."])) == [
        "1. In",
        f" {'a' * 78}.",
        f"   {'b' * 70} and",
        "   more, for long.",
    ]
    assert list(terminal.row_lines(["層層層", "1"], [4, 3])) == ["層層層", "      1"]
    assert list(terminal.row_lines(["e\u0301", "22"], [4, 3])) == ["e\u0301    22"]


def test_layers_that_map_to_other_widths_are_not_folded():
    sides = [(8, 16), (16, 8), (8, 16)]
    model = torch.nn.Sequential(*(torch.nn.Linear(*each, bias=False) for each in sides))
    assert "×3" not in flopsx.measure(model, torch.ones(4, 8)).report(min_share=0)

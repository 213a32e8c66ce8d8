"""Every output for profiles that were saved in format 1, to the letter.

After a change that is meant, run this with FLOPSX_PIN=1 and read the difference in expected/.
"""

import os
from pathlib import Path

import pytest

import flopsx
from flopsx.cli.main import main
from tests.result.old_files import assert_has_all_of

PROFILES = Path(__file__).with_name("profiles")
NAMES = ["cpu", "meta", "times-only", "gpu.rank1"]
VIEWS = [
    "",
    "--all --sort flops --phase recompute",
    "--depth 1 --sort name",
    "--filter up",
    "--by module --depth 2",
    "--by class",
    "--by op --phase backward",
    "--by shape --filter head",
]


def check(name, text):
    path = Path(__file__).with_name("expected") / name
    if os.environ.get("FLOPSX_PIN"):
        path.write_text(text, "utf-8")
    assert text == path.read_text("utf-8")


@pytest.mark.parametrize("suffix", ["txt", "md", "csv", "speedscope.json"])
@pytest.mark.parametrize("name", NAMES)
def test_reports(name, suffix, tmp_path):
    parts, output = [], tmp_path / f"p.{suffix}"
    for view in VIEWS if name == "cpu" else VIEWS[:1] + VIEWS[5:6]:
        arguments = ["report", str(PROFILES / f"{name}.json"), *view.split(), "-o", str(output)]
        assert main(arguments) == 0
        parts.append(f"==== {view}\n{output.read_text('utf-8')}")
    check(f"{name}/{name}.{suffix}.out", "".join(parts))


@pytest.mark.parametrize("name", NAMES)
def test_the_page(name, show):
    page, lines = show(flopsx.load(PROFILES / f"{name}.json")), []
    for by in ("tree", "module", "class", "op", "shape"):
        page.select_option("#by", by)
        lines.append(f"==== {by}")
        lines += page.evaluate(
            """[...document.querySelectorAll("#table .row")]
            .map((row) => [...row.children].map((cell) => cell.textContent).join(" | "))"""
        )
    for part in ("h1", "#findings", ".listing", "#flame", "#roofline-note", "#remarks"):
        lines += [f"==== {part}", *page.locator(part).all_text_contents()]
    check(f"{name}/{name}.html.out", "\n".join(lines) + "\n")


@pytest.mark.parametrize("after", NAMES)
def test_diff(after, capsys):
    assert main(["diff", str(PROFILES / "cpu.json"), str(PROFILES / f"{after}.json")]) == 0
    check(f"{after}/diff-{after}.out", capsys.readouterr().out)


def test_merge(tmp_path):
    merged = flopsx.merge(sorted(PROFILES.glob("gpu.rank*.json")))
    check("merged.txt.out", merged.report(min_share=0) + "\n")
    merged.save(tmp_path / "job.json")
    assert_has_all_of(flopsx.load(tmp_path / "job.json"), PROFILES / "job.json")


@pytest.mark.parametrize("path", sorted(PROFILES.iterdir()), ids=lambda path: path.name)
def test_format_1_survives_a_round_trip(path, tmp_path):
    flopsx.load(path).save(tmp_path / "p.json")
    assert_has_all_of(flopsx.load(tmp_path / "p.json"), path)

"""The report as one self-contained HTML page, drawn by the scripts in page/."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Iterator
from importlib.resources import files
from string import Template
from typing import Any

from flopsx import units
from flopsx.analysis.findings.finding import Finding
from flopsx.analysis.findings.stalls import stalls_in
from flopsx.analysis.summary import Analyzed
from flopsx.reports.formats.page_data import SHARED, pack
from flopsx.reports.formats.page_links import Target, module_target, target_of
from flopsx.reports.summary.explanations import explanations
from flopsx.reports.summary.listings import Listing, layouts, listings, source_lines
from flopsx.reports.summary.overview import title_and_summary
from flopsx.reports.summary.remarks import remarks
from flopsx.reports.summary.steps import describe_slow_step
from flopsx.reports.table.basis import caption, on_basis
from flopsx.reports.table.columns import device_clock, is_predicted
from flopsx.reports.table.view import View

# Each script uses the ones before it.
_SCRIPTS = "drawing units profile state details rows table flame roofline steps ranks address"


def render(profile: Analyzed, view: View) -> str:
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
    shown = on_basis(profile, view.per)
    steps = _steps(profile, shown)
    targets = [_linked(profile, shown, each, steps) for each in profile.analysis.findings]
    ranks = profile.job.times if profile.job and len(profile.job.times) > 1 else ()
    data = pack(shown, view) | {"findings": targets, "steps": steps, "ranks": ranks}
    packed = json.dumps(data, separators=(",", ":"))
    title, *lines = title_and_summary(profile)
    # What was asked for comes before the table of costs.
    listed, lines_of_code = list(listings(shown)), source_lines(shown)
    first = [listed.pop(0)] if layouts(profile).rows else []
    if lines_of_code.rows:
        (first if view.by == "line" else listed).append(lines_of_code)
    return Template(_asset("page.html")).substitute(
        headline=_text(title.removeprefix("flopsx: ")),
        mood="hang" if profile.hang else "",
        summary_lines=_each("p", lines),
        findings=_findings(profile, targets, has_chart=bool(steps)),
        first_listings="".join(map(_listing, first)),
        basis=_text(caption(profile, view.per)),
        legend=_each("p", _legend(shown)),
        listings="".join(map(_listing, listed)),
        remarks=_each("li", remarks(profile)),
        style=_asset("page.css"),
        # With every "<" escaped, no name in the data can close the script element.
        data=packed.replace("<", "\\u003c"),
        data_hash=_hash(packed),
        script=script,
        script_hash=_hash(script),
    )


def render_frame(profile: Analyzed) -> str:
    """Returns the page in an iframe, which keeps its styles and script apart from a notebook's."""
    return (
        '<iframe title="flopsx profile" sandbox="allow-scripts" '
        'style="width:100%;height:760px;border:0" '
        f'srcdoc="{html.escape(render(profile, View()))}"></iframe>'
    )


def _asset(name: str) -> str:
    return files("flopsx.reports.formats").joinpath("page").joinpath(name).read_text("utf-8")


def _text(text: str) -> str:
    return html.escape(units.printable(text))


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _each(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{_text(text)}</{tag}>" for text in texts)


def _listing(listing: Listing) -> str:
    rows = [_each("th", listing.titles), *(_each("td", cells) for cells in listing.rows)]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f"<section><h2>{_text(listing.heading)}</h2>"
        f'<div class="listing" tabindex="0"><table>{body}</table></div></section>'
    )


def _linked(
    profile: Analyzed, shown: Analyzed, finding: Finding, steps: dict[str, Any] | None
) -> Target | None:
    """A stall links to its worst step, which has a target of its own."""
    if finding.kind == "stall" and steps and (stalls := stalls_in(profile)):
        worst, _ = stalls.slowest[0]
        if any(each["index"] == worst.index for each in steps["slowest"]):
            return {"step": worst.index}
    return target_of(shown, finding)


def _findings(profile: Analyzed, targets: list[Target | None], has_chart: bool) -> str:
    items = []
    for number, finding in enumerate(profile.analysis.findings):
        text = _text(finding.text)
        if finding.kind == "drift" and has_chart:
            items.append(f'<li><a href="#step-chart" data-jump>{text}</a></li>')
        elif targets[number]:
            items.append(f'<li><a href="#table" data-finding="{number}">{text}</a></li>')
        else:
            items.append(f"<li><span>{text}</span></li>")
    if not items:
        return '<p id="findings" class="quiet">Nothing stands out.</p>'
    return f'<ol id="findings">{"".join(items)}</ol>'


def _legend(profile: Analyzed) -> Iterator[str]:
    whole = profile.total.all_phases
    yield from explanations(profile)
    if is_predicted(profile):
        yield "Every time on this page is predicted from the peaks. None was measured."
    elif clock := device_clock(whole):
        yield f"Times and rates are {clock.title} time."
    if whole.shared_seconds:
        yield f'{SHARED} marks times that include shared time. The column "shared" says how much.'
    if profile.total.memory:
        yield (
            "Memory is the bytes that a module held at the peak, and activations those that its "
            "forward left alive for backward. Gradients and optimizer are the bytes of its "
            "parameters' gradients and of their optimizer state."
        )


def _steps(profile: Analyzed, shown: Analyzed) -> dict[str, Any] | None:
    times = profile.step_times
    if times is None or len(times.series) < 2:
        return None
    slowest = [
        {
            "index": step.index,
            "seconds": step.seconds,
            "text": units.printable(describe_slow_step(step)),
            "target": None if step.module is None else module_target(shown, step.module),
            "phase": step.phase,
        }
        for step in profile.slowest_steps
        if step.stands_out(times.usual_for(step.tokens))
    ]
    return {"series": times.series, "median": times.median, "slowest": slowest}

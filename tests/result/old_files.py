"""Checks that a profile has all that a file of format 1 says, without the product's upgrade."""

import json
from pathlib import Path

from tests.helpers import PHASES

# Written by flopsx at commit 70a59bc, and those named "early" at d46842c. Never write them again.
OLD_FILES = Path(__file__).with_name("format-1")


def assert_has_all_of(profile, path):
    old = json.loads(path.read_text())
    assert (old.pop("format"), old.pop("version")) == ("flopsx-profile", 1)
    nodes = (profile.total, *profile.modules)
    for node, record in zip(nodes, old["nodes"], strict=True):
        parent = record.pop("parent")
        assert node is profile.total if parent is None else node in nodes[parent].children
    for record in (*old["nodes"], *old["regions"]):
        record.setdefault("own", {phase: record[phase] for phase in PHASES})
    _assert_holds(nodes, old.pop("nodes"), "nodes")

    peaks = old.pop("peaks")
    old["hardware"] = peaks and peaks | (old.get("hardware") or {})
    for curve in (old["hardware"] or {}).get("curves", ()):
        curve["benchmark"] = curve.pop("family")
        curve["points"] = [list(map(float, point)) for point in curve["points"]]
    for each in old["unused_parameters"]:
        if each["steps_used"] and each["reason"] == "its module never ran":
            each["reason"] = "only some steps use it"
    _assert_holds(profile, old, "profile")


def _assert_holds(new, old, path):
    if isinstance(old, dict) and not isinstance(new, dict):
        for key, value in old.items():
            _assert_holds(getattr(new, key), value, f"{path}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), path
        for index, pair in enumerate(zip(new, old, strict=True)):
            _assert_holds(*pair, f"{path}[{index}]")
    else:
        assert (type(new), new) == (type(old), old), path

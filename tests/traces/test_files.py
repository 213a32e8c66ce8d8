"""Traces as people really have them, bad files, and the commands."""

import gzip
import json
import os
import pty
import subprocess
import sys
import threading

import pytest

import flopsx
from flopsx.cli.main import main
from flopsx.traces.reading import document
from tests.helpers import ROOT, run_python
from tests.traces.written import GEMM, Trace, microseconds, one_product

TEXT = one_product().text()


def loaded(folder, data):
    (folder / "trace.json").write_bytes(data.encode() if isinstance(data, str) else data)
    return flopsx.load(folder / "trace.json")


def with_events_first():
    trace = one_product()
    return json.dumps({"metadata": {"traceEvents": []}, "traceEvents": trace.events} | trace.header)


SAME = {
    "gzipped": gzip.compress(TEXT.encode()),
    "in two gzip members": gzip.compress(TEXT[:99].encode()) + gzip.compress(TEXT[99:].encode()),
    "with a byte order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "indented, sorted, CRLF": one_product().text(indent=4, sort_keys=True).replace("\n", "\r\n"),
    "events first": with_events_first(),
    "Kineto's N/A": TEXT.replace('"args": {}', '"args": {"a": N/A, "b": -nan, "c": , "d": inf}'),
    "an invalid byte": TEXT.replace('"args": {}', '"args": {"a": "@"}')
    .encode()
    .replace(b"@", b"\xff"),
}


@pytest.mark.parametrize("form", SAME)
def test_other_forms_give_the_same_profile(tmp_path, form):
    assert loaded(tmp_path, SAME[form]) == loaded(tmp_path, TEXT)


def test_a_bare_list_of_events_in_any_order_loads(tmp_path):
    profile = loaded(tmp_path, json.dumps(one_product().events[::-1]))
    assert profile.ops == loaded(tmp_path, TEXT).ops


def test_a_trace_can_come_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[SAME["gzipped"]], daemon=True).start()
    assert flopsx.load(pipe) == loaded(tmp_path, TEXT)


def many_products(count, name="r"):
    trace = Trace()
    for at in range(0, 10 * count, 10):
        trace.range(name, at, 5)
        trace.run("aten::mm", at, at + 5, 2, [2, 3], [3, 4])
    return trace


@pytest.mark.parametrize("piece", [97, 5000])
def test_pieces_may_end_anywhere_even_where_a_name_looks_like_events(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(document, "_PIECE_BYTES", piece)
    monkeypatch.setattr("flopsx.storage.source._HEAD_BYTES", piece)
    name = 'é}, {"ph": "X"}], "traceEvents": [{'
    profile = loaded(tmp_path, many_products(50, name).text(ensure_ascii=False))
    assert (profile[name].calls, profile[name].forward.macs, profile.trace.kernels) == (
        50,
        1200,
        50,
    )


BAD = {
    "truncated: it ends in the middle": TEXT[:-40],
    "truncated: its gzip data": SAME["gzipped"][:-30],
    "cannot be unpacked": SAME["gzipped"][:-8] + b"\0" * 8,
    "damaged: .* near .*aten::mm": TEXT.replace('"aten::mm"', "aten::mm"),
    r"not a torch.profiler trace: Expected `float.* at `event.ts`": TEXT.replace(
        "1000000005.0", "[]"
    ),
    "out of range": TEXT.replace("1000000005.0", "1e300"),
    "has no ops or kernels": '{"traceEvents": [{"ph": "X", "cat": "v8", "name": "GC", "ts": 1}]}',
    "it is empty, or": '{"schemaVersion": 1, "traceEvents": []}',
    "not a flopsx profile or a torch.profiler trace": '{"hidden_size": 64}',
    "damaged": '{"traceEvents": [{"args": {"dtype": ' + "[" * 10**6,
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, message):
    with pytest.raises(ValueError, match=rf"trace\.json .*{message}"):
        loaded(tmp_path, BAD[message])


def test_flopsxs_own_timeline_is_no_trace(tmp_path):
    with flopsx.profile(timeline=1) as profiler, flopsx.region("work"):
        pass
    profiler.result().save(tmp_path / "p.trace.json")
    with pytest.raises(ValueError, match="a timeline that flopsx exported"):
        flopsx.load(tmp_path / "p.trace.json")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_past_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch, pack):
    monkeypatch.setenv("FLOPSX_MAX_TRACE_MB", "10")
    monkeypatch.setattr(document, "_decode_events", None)
    with pytest.raises(ValueError, match=r"over 10 MB .* raise FLOPSX_MAX_TRACE_MB"):
        loaded(tmp_path, pack(TEXT[:-2].encode() + b" " * 2 * 10**7 + b"]}"))


@pytest.mark.parametrize(
    "shapes", [[[-1, 2], [2, 2]], [[2**70, 2], [2, 2]], [[3, 2], [5, 2]], "x", [{}]]
)
def test_shapes_that_make_no_sense_leave_the_op_uncounted(tmp_path, shapes):
    trace = one_product()
    trace.events[2]["args"]["Input Dims"] = shapes
    profile = trace.load(tmp_path)
    assert [(op.name, microseconds(op.seconds)) for op in profile.uncounted] == [("aten::mm", 50)]


def test_times_need_no_torch(tmp_path):
    code = f"""
        import sys
        sys.modules["torch"] = None
        import flopsx
        profile = flopsx.load({str(one_product().save(tmp_path))!r})
        print([(op.name, op.kernel_seconds, op.macs) for op in profile.ops], profile)
    """
    output = " ".join(run_python(code).stdout.split())
    assert output.startswith("[('aten::mm', 5e-05, None)]")
    assert "The GPU was busy for 50.0us (50%)" in output
    assert "Nothing is counted, since that needs torch" in output


def without_shapes_or_modules():
    trace = Trace(rank=1)
    trace.run("aten::mm", 0, 5, 50, kernel=GEMM)
    trace.all_reduce(5, 55, 20)
    return trace


@pytest.mark.parametrize("make", [one_product, without_shapes_or_modules])
def test_a_trace_is_saved_and_shown_like_any_profile(tmp_path, make):
    profile = make().load(tmp_path)
    profile.save(tmp_path / "p.json")
    assert flopsx.load(tmp_path / "p.json") == profile
    for ending in ("html", "csv", "md", "tex", "txt", "speedscope.json"):
        for by in ("tree", "class", "op"):
            profile.save(tmp_path / f"p.{ending}", by=by)
            assert "n/a param" not in (tmp_path / f"p.{ending}").read_text()
    columns = ["params", "trainable_params", "time"]
    assert "Left out, since no row has a figure: params, trainable." in profile.report(
        columns=columns
    )


@pytest.mark.parametrize("make", [one_product, without_shapes_or_modules])
def test_the_page_of_a_trace_works(tmp_path, show, make):
    text = show(make().load(tmp_path)).inner_text("body")
    assert "flopsx a trace" in text
    assert not {"NaN", "undefined", "null"} & set(text.split())


def test_a_saved_profile_may_be_gzipped_too(tmp_path):
    (profile := one_product().load(tmp_path)).save(tmp_path / "p.json")
    assert loaded(tmp_path, gzip.compress((tmp_path / "p.json").read_bytes())) == profile


def test_the_commands_take_traces(tmp_path, capsys):
    slower = one_product(rank=1)
    slower.events[-1]["dur"] = 75
    paths = [
        str(one_product(rank=0).save(tmp_path, "a.json")),
        str(slower.save(tmp_path, "b.json")),
    ]
    assert main(["report", paths[0]]) == main(["report", *paths]) == main(["merge", *paths]) == 0
    assert "a trace of 1 step on 2 ranks" in capsys.readouterr().out
    assert main(["diff", *paths, "--fail-above", "kernel_seconds=40%"]) == 1
    assert "+50.0%" in capsys.readouterr().out


def test_a_terminal_shows_a_progress_bar(tmp_path):
    code = f"""if True:
        import flopsx
        from flopsx.reports.formats import progress
        progress._SECONDS_BEFORE_BAR = 0
        flopsx.load({str(without_ops().save(tmp_path))!r})
    """
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    subprocess.run(
        [sys.executable, "-c", code], stderr=theirs, cwd=ROOT, env=environment, check=True
    )
    os.close(theirs)
    assert b"reading " in os.read(ours, 10**5)
    os.close(ours)


def without_ops():
    trace = Trace()
    trace.kernel(GEMM, 5, 10, trace.launch(0))
    return trace

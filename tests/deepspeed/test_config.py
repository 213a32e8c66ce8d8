import pytest

from flopsx.integrations.deepspeed.config import Config, read_config

TEXT = """// für two ranks
{
  "train_batch_size": 8,  # not ours
  /* ours */
  "flops_profiler": {
    "enabled": true,
    profile_step: 3
    "module_depth": 2, "top_modules": 4, "detailed": false,
    "output_file": "größe.txt",
    "recompute_fwd_factor": 0.5,
  },
  "zero_optimization": {"stage": 2, "ignore_unused_parameters": false,},
}
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_is_read_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "ds_config.json"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_config(path) == Config(True, 3, 2, 4, False, "größe.txt", 0.5, "raise")


def test_the_defaults_are_deepspeeds():
    assert read_config({"flops_profiler": {}}) == Config(False, 1, -1, 1, True, None, 0.0, "report")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b'{\n"flops_profiler": {"enabled": true', "line 2"),
        (b'{"a": 1 /* never closed', "not a valid DeepSpeed config"),
        (b"[1]", "must hold an object"),
        (b'{"flops_profiler": {"enabled": true, "enabled": false}}', "'enabled' is given twice"),
        (b'{"flops_profiler": {"enabled": "yes"}}', r"flops_profiler\.enabled must be"),
        (b'{\n"a": "\xfc"}', "'utf-8' codec can't decode byte 0xfc in position 8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, data, message):
    path = tmp_path / "ds_config.json"
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"ds_config.json.*{message}"):
        read_config(str(path))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("enabled", "false"),
        ("profile_step", 1.5),
        ("profile_step", True),
        ("profile_step", -1),
        ("module_depth", -2),
        ("top_modules", "3"),
        ("detailed", None),
        ("output_file", 3),
        ("recompute_fwd_factor", float("nan")),
    ],
)
def test_a_wrong_value_is_named(key, value):
    with pytest.raises(ValueError, match=f"flops_profiler.{key} must be .*, not {value!r}"):
        read_config({"flops_profiler": {key: value}})


def test_a_wrong_key_or_section_is_named():
    with pytest.raises(ValueError, match=r"'profile_steps'\. Did you mean 'profile_step'"):
        read_config({"flops_profiler": {"profile_steps": 1}})
    with pytest.raises(ValueError, match="flops_profiler must be an object"):
        read_config({"flops_profiler": True})
    with pytest.warns(RuntimeWarning, match="Is 'flop_profiler' meant"):
        assert not read_config({"flop_profiler": {"enabled": True}}).enabled


def policy(zero):
    return read_config({"flops_profiler": {}, "zero_optimization": zero}).unused_parameters


@pytest.mark.parametrize("key", ["ignore_unused_parameters", "find_unused_parameters"])
def test_either_spelling_chooses_the_policy(key):
    assert [policy({key: value}) for value in (True, False, "auto")] == [
        "ignore",
        "raise",
        "report",
    ]
    with pytest.raises(ValueError, match=f"{key} must be true or false"):
        policy({key: "no"})


def test_no_spelling_means_report_and_two_must_agree():
    assert policy({"stage": 2}) == policy(True) == "report"
    with pytest.raises(ValueError, match="disagree"):
        policy({"ignore_unused_parameters": True, "find_unused_parameters": False})

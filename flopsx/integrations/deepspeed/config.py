"""The settings that flopsx takes from a DeepSpeed config, and their checks."""

import difflib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from flopsx.capture.warning import warn
from flopsx.integrations.deepspeed.config_file import load_config_file
from flopsx.options import Policy

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]
OutputFile = str | os.PathLike[str] | None

_SECTION = "flops_profiler"
_POLICY_KEYS = ("ignore_unused_parameters", "find_unused_parameters")


@dataclass(frozen=True, slots=True)
class Config:
    enabled: bool = False
    profile_step: int = 1
    module_depth: int = -1
    top_modules: int = 1
    detailed: bool = True
    output_file: OutputFile = None
    recompute_fwd_factor: float = 0.0
    unused_parameters: Policy = "report"


# For each key: what an error message asks for, the accepted type, and a number's least value.
_RULES: dict[str, tuple[str, Any, int | None]] = {
    "enabled": ("true or false", bool, None),
    "profile_step": ("a whole number, 0 or more", Integral, 0),
    "module_depth": ("a whole number, or -1 for all depths", Integral, -1),
    "top_modules": ("a whole number, 0 or more", Integral, 0),
    "detailed": ("true or false", bool, None),
    "output_file": ("a path or null", str | os.PathLike | None, None),
    "recompute_fwd_factor": ("a number, 0 or more", Real, 0),
}


def check_settings(prefix: str = "", /, **settings: Any) -> None:
    for key, value in settings.items():
        wanted, kind, least = _RULES[key]
        is_valid = isinstance(value, kind)
        if is_valid and least is not None:
            is_valid = not isinstance(value, bool) and least <= value < math.inf
        if not is_valid:
            raise ValueError(f"{prefix}{key} must be {wanted}, not {value!r:.60}")


def read_config(source: ConfigSource) -> Config:
    """Reads flopsx's settings from a whole DeepSpeed config: a dict, or the path of a file."""
    if isinstance(source, Mapping):
        return _settings(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"config must be a dict or a path, not {type(source).__name__}")
    config = load_config_file(source)
    try:
        return _settings(config)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _settings(config: Mapping[str, Any]) -> Config:
    if _SECTION not in config:
        near = difflib.get_close_matches(_SECTION, [str(key) for key in config], n=1, cutoff=0.8)
        hint = f" Is {near[0]!r} meant to be it?" if near else ""
        warn(f'the config has no "{_SECTION}" section, so nothing is profiled.{hint}')
    section = _section(config, _SECTION)
    for key in section:
        if key not in _RULES:
            near = difflib.get_close_matches(str(key).lower(), _RULES, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"Its keys are {', '.join(_RULES)}."
            raise ValueError(f"{_SECTION} has an unknown key, {key!r:.60}. {hint}")
    check_settings(f"{_SECTION}.", **section)
    return Config(**section, unused_parameters=_policy(config))


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = config.get(name, {})
    if not isinstance(section, Mapping):
        raise ValueError(f"{name} must be an object with keys, not {section!r:.60}")
    return section


def _policy(config: Mapping[str, Any]) -> Policy:
    # Old configs have a bare `"zero_optimization": true`.
    if isinstance(config.get("zero_optimization"), bool | None):
        return "report"
    zero = _section(config, "zero_optimization")
    given = {key: zero[key] for key in _POLICY_KEYS if zero.get(key, "auto") != "auto"}
    for key, value in given.items():
        if not isinstance(value, bool):
            raise ValueError(f"zero_optimization.{key} must be true or false, not {value!r:.60}")
    if len(set(given.values())) > 1:
        raise ValueError(
            f"zero_optimization.{_POLICY_KEYS[0]} and its older spelling, {_POLICY_KEYS[1]}, "
            "disagree. Keep only the first"
        )
    if not given:
        return "report"
    return "ignore" if all(given.values()) else "raise"

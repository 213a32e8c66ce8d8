"""Reads a DeepSpeed config file, which is Hjson in UTF-8 or UTF-16."""

import json
import os
from collections.abc import Iterable
from importlib import import_module
from typing import Any

# A config has a few kilobytes, and Hjson is parsed in pure Python.
_LIMIT_MB = 1


def load_config_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    with open(path, "rb") as file:
        data = file.read(_LIMIT_MB * 10**6 + 1)
    if len(data) > _LIMIT_MB * 10**6:
        raise ValueError(
            f"{path} is over {_LIMIT_MB} MB, which is too large for a DeepSpeed config. If it is "
            "one, parse it yourself and pass the dict"
        )
    hjson = import_module("hjson")
    try:
        text = data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
        if not text.strip():
            raise ValueError("the file is empty")
        config = hjson.loads(text, object_pairs_hook=_without_duplicates)
        if not isinstance(config, dict):
            raise ValueError(f"it must hold an object in braces, not {config!r:.60}")
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid DeepSpeed config: {error}") from None
    except IndexError:  # hjson raises this if the text ends in a comment or a ''' string
        raise ValueError(f"{path} is not a valid DeepSpeed config: it ends too early") from None
    return config


def _without_duplicates(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found

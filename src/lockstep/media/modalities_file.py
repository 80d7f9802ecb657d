"""Reads the file that the `modalities` option names."""

import itertools
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, cast, get_args

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import OptionError, one_line
from lockstep.base.sizes import format_size
from lockstep.base.text_files import decode_text
from lockstep.media.layouts import modalities_of
from lockstep.media.modalities import IdRange, Kind, Layout, Modalities

MAX_FILE_BYTES = 1 << 20
MAX_RANGES = 1024  # they reach a rank in one argument of its command

_check = Checker(OptionError)


def read_modalities(path: str, vocab_size: int) -> Modalities:
    values = _object(path, _read_json(path), ["layout", "ranges", "frame_tokens"])
    if not values.keys() & {"layout", "ranges"}:
        raise OptionError(f"{path} must have a layout or ranges")
    layout = None
    if "layout" in values:
        layout = _check.choice(f"layout in {path}", values["layout"], ["orpheus", "commavq"])
    modalities = modalities_of(cast(Layout | None, layout), vocab_size)
    if any(each.last >= vocab_size for each in modalities.ranges):
        raise OptionError(
            f"the layout {layout} in {path} has ids up to {modalities.ranges[-1].last}, "
            f"and the model's end at {vocab_size - 1}"
        )
    listed = _check.items(f"ranges in {path}", values.get("ranges", []))
    if len(listed) > MAX_RANGES:
        raise OptionError(f"{path} has {len(listed)} ranges, and the limit is {MAX_RANGES}")
    given = [_range(f"ranges[{i}] in {path}", each, vocab_size) for i, each in enumerate(listed)]
    ranges = sorted([*modalities.ranges, *given])
    for a, b in itertools.pairwise(ranges):
        if b.first <= a.last:
            raise OptionError(
                f"in {path}, the {a.kind} ids {a.first} to {a.last} "
                f"overlap the {b.kind} ids {b.first} to {b.last}"
            )
    if "frame_tokens" in values:
        if modalities.frame_tokens or all(each.kind != "video" for each in ranges):
            why = "its layout sets that" if modalities.frame_tokens else "no ids are video"
            raise OptionError(f"{path} has frame_tokens, but {why}")
        count = _check.integer(f"frame_tokens in {path}", values["frame_tokens"], 1)
        modalities = replace(modalities, frame_tokens=count)
    return replace(modalities, ranges=tuple(each for each in ranges if each.kind != "text"))


def _range(name: str, value: object, vocab_size: int) -> IdRange:
    values = _object(name, value, IdRange._fields)
    if missing := [key for key in IdRange._fields if key not in values]:
        raise OptionError(f"{name} lacks {missing[0]}")
    kind = _check.choice(f"kind of {name}", values["kind"], get_args(Kind))
    first = _check.integer(f"first of {name}", values["first"], 0, vocab_size - 1)
    last = _check.integer(f"last of {name}", values["last"], first, vocab_size - 1)
    return IdRange(first, last, cast(Kind, kind))


def _object(name: str, value: object, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _check.refuse(name, "an object", value)
    for key in value:
        _check.choice(f"a key of {name}", key, keys)
    return value


def _read_json(path: str) -> object:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise OptionError(f"cannot read {path}: {one_line(error)}") from None
    if len(data) > MAX_FILE_BYTES:
        raise OptionError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}")
    text = decode_text(data, path, OptionError)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not valid JSON: {one_line(error)}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"it repeats the key {shown(key)}")
        values[key] = value
    return values

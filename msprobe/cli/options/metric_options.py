"""The options of `msaccucmp.py compare` that choose metrics and operators."""

import re
from functools import partial
from pathlib import Path

from msprobe.ascend.compare.operator_request import METRICS, CustomMetric
from msprobe.core.errors import UserError
from msprobe.core.files.user_code import find_scripts


def custom_metrics(folder: Path | None, settings: str | None) -> dict[str, CustomMetric]:
    """Find the metric scripts in a folder. `settings` reads `Name:key=value,key=value;Other:key=value`."""
    scripts = find_scripts(folder / "algorithm", "alg_") if folder else {}
    if folder and not (scripts or find_scripts(folder / "format_convert", "convert_")):
        raise UserError(
            f"{folder} holds no algorithm/alg_NAME.py and no format_convert/convert_SOURCE_to_TARGET.py",
            remedy="name the folder that holds one of those two folders",
        )
    given: dict[str, dict[str, str]] = {}
    for entry in filter(str.strip, (settings or "").split(";")):
        name, _, listed = (part.strip() for part in entry.partition(":"))
        pairs = [pair.partition("=") for pair in listed.split(",")]
        if name not in (*scripts, *METRICS) or not all(key.strip() and equals for key, equals, _ in pairs):
            raise UserError(f"cannot use {entry!r} in -a", remedy="write Name:key=value for a metric of -c")
        given.setdefault(name, {}).update((key.strip(), value.strip()) for key, _, value in pairs)
    return {name: CustomMetric(script, given.get(name, {})) for name, script in scripts.items()}


def chosen_metrics(words: list[str], custom: dict[str, CustomMetric]) -> tuple[str, ...]:
    known = dict.fromkeys((*METRICS, *custom))
    spellings = {name.lower(): [name] for name in known} | {str(n): [name] for n, name in enumerate(METRICS)}
    spellings["all"] = list(known)
    chosen = re.findall(r"[^\s,]+", " ".join(words))
    if unknown := [word for word in chosen or [""] if word.lower() not in spellings]:
        raise UserError(f"there is no metric {unknown[0]!r}", remedy=f"choose all, 0 to 9, or {', '.join(known)}")
    return tuple(dict.fromkeys(name for word in chosen for name in spellings[word.lower()]))


def operator_range(text: str) -> "partial[bool]":
    match = re.fullmatch(r"([0-9]{0,9}),(-1|[0-9]{0,9}),([1-9][0-9]{0,8})?", text.replace(" ", ""))
    if match is None or 0 <= int(match[2] or -1) < int(match[1] or 1):
        raise UserError(f"cannot use the range {text!r}", remedy="write start,end,step, such as 1,-1,1")
    return partial(_is_in_range, int(match[1] or 1), int(match[2] or -1), int(match[3] or 1))


def operator_list(text: str) -> "partial[bool]":
    if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", text.replace(" ", "")):
        raise UserError(f"cannot use the selection {text!r}", remedy="list operators' ids, such as 3,7")
    return partial(_is_among, frozenset(map(int, text.split(","))))


def _is_in_range(start: int, end: int, step: int, sequence: int, last: int) -> bool:
    """Say whether a range selects an operator. Its end is always included, and -1 is the last operator."""
    end = last if end < 0 else min(end, last)
    return start <= sequence and (sequence == end or sequence in range(start, end, step))


def _is_among(chosen: frozenset[int], sequence: int, _last: int) -> bool:
    return sequence in chosen

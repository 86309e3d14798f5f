"""The kinds of value in a `config.json`. A check raises `ValueError` with what to write instead."""

import itertools
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema

from msprobe.config.number_ranges import RANGE, parse_range
from msprobe.config.spelling import closest

Summary = Literal["statistics", "md5", "xor"]
_GRAPH_SUMMARIES = (
    *("max", "min", "mean", "l2norm", "count", "zero count", "negative zero count", "positive zero count"),
    *("nan count", "negative inf count", "positive inf count", "hash", "md5"),
)
MAX_NUMBER = 1_000_000


@dataclass(frozen=True, slots=True)
class NumberRanges:
    """The ranks or steps that a config selects, such as `[0, "2-5"]`. Without any range, it selects every number."""

    ranges: tuple[range, ...] = ()  # ascending, and apart

    @classmethod
    def parse(cls, items: object) -> "NumberRanges":
        """Parse and merge numbers and ranges. Raises `ValueError` with the remedy."""
        if not isinstance(items, list | tuple | range):
            raise ValueError('make it a list, such as [3] or [0, "2-5"], or [] for all')
        merged: list[range] = []
        for span in sorted((parse_range(item, MAX_NUMBER) for item in items), key=lambda span: span.start):
            if merged and span.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
            else:
                merged.append(span)
        return cls(tuple(merged))

    def selects(self, number: int) -> bool:
        return not self.ranges or any(number in span for span in self.ranges)

    def items(self) -> list[int | str]:
        return [span.start if len(span) == 1 else f"{span.start}-{span[-1]}" for span in self.ranges]

    def __str__(self) -> str:
        return json.dumps(self.items())


def suggest_choice(word: object, choices: Collection[str]) -> str:
    listed = ", ".join(f'"{choice}"' for choice in choices)
    close = closest(word, choices)
    return f'did you mean "{close}"? The choices are {listed}' if close else f"use one of {listed}"


def _check_names(names: list[str]) -> list[str]:
    if not all(name.strip() for name in names):
        raise ValueError("remove the empty name")
    return [name.strip() for name in names]


def _check_patterns(names: list[str]) -> list[str]:
    for name in names:
        if name.startswith("name-regex("):
            if not name.endswith(")"):
                raise ValueError("close the bracket of name-regex(PATTERN)")
            try:
                re.compile(name.removeprefix("name-regex(")[:-1])
            except (re.error, RecursionError, OverflowError) as error:
                raise ValueError(f"correct the pattern: {error}") from None
    return names


def _check_data_mode(words: list[str]) -> list[str]:
    if "all" in words and set(words) != {"all"}:
        raise ValueError('write ["all"] alone, or leave "all" out')
    return words or ["all"]


def _check_summary_mode(value: object) -> object:
    words, choices = (value, _GRAPH_SUMMARIES) if isinstance(value, list) else ([value], get_args(Summary))
    for word in words:
        if word not in choices:
            raise ValueError(suggest_choice(word, choices))
    return value or "statistics"


def _check_limit(count: int) -> int:
    if count < 1 and count != -1:
        raise ValueError("make it 1 or more, or -1 for no limit")
    return count


def _check_bounds(bounds: list[float]) -> list[float]:
    if any(low >= high for low, high in itertools.pairwise(bounds)):
        raise ValueError("make each number greater than the one before it")
    return [int(bound) if bound.is_integer() else bound for bound in map(float, bounds)]


def _check_path(path: str) -> str:
    if any(character < " " for character in path.strip()):
        raise ValueError(r"write / between folders: in JSON, \t and \n stand for control characters")
    return path.strip()


def _array(*kinds: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": {"anyOf": list(kinds)}}


NumberList = Annotated[
    NumberRanges,
    PlainValidator(NumberRanges.parse),
    PlainSerializer(NumberRanges.items),
    WithJsonSchema(
        _array({"type": "integer", "minimum": 0, "maximum": MAX_NUMBER}, {"type": "string", "pattern": RANGE})
    ),
]
Names = Annotated[list[str], AfterValidator(_check_names)]
Patterns = Annotated[Names, AfterValidator(_check_patterns)]
# The manual of 1.0.4 writes "" for no files.
Files = Annotated[
    Names,
    BeforeValidator(lambda value: [] if value == "" else value),
    WithJsonSchema({"anyOf": [_array({"type": "string"}), {"const": ""}]}),
]
DataMode = Annotated[list[Literal["all", "forward", "backward", "input", "output"]], AfterValidator(_check_data_mode)]
SummaryMode = Annotated[
    Summary | list[str],
    PlainValidator(_check_summary_mode),
    PlainSerializer(lambda value: value),
    WithJsonSchema({"anyOf": [{"enum": list(get_args(Summary))}, _array({"enum": list(_GRAPH_SUMMARIES)})]}),
]
Limit = Annotated[int, AfterValidator(_check_limit), Field(json_schema_extra={"minimum": -1, "not": {"const": 0}})]
Count = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=-1, le=65535)]
Bounds = Annotated[list[Annotated[float, Field(ge=-(2**63), le=2**63 - 1)]], AfterValidator(_check_bounds)]
PathText = Annotated[str, AfterValidator(_check_path)]

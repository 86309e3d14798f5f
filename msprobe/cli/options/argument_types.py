"""Kinds of argument that several commands take."""

import argparse
import math
import re

from msprobe.config.number_ranges import parse_range

_MAX_NUMBERS = 1_000_000


def index(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def positive(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,17}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def tolerance(text: str) -> float:
    if not 0 <= (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return number


def seconds(text: str) -> float:
    if not (number := float(text)) > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return number


def number_ranges(text: str) -> list[range]:
    """Parse ranks or steps, such as `0,2,4-7`. `all` and `[]` give no range, which selects every number."""
    try:
        return [] if text in ("all", "[]") else [parse_range(part) for part in text.strip("[]").split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0,2,4-7, or all: {error}") from None


def number_list(text: str) -> list[int]:
    """Parse ranks or steps as `number_ranges` does, and list each number."""
    ranges = number_ranges(text)
    if sum(map(len, ranges)) > _MAX_NUMBERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of at most {_MAX_NUMBERS:,} numbers")
    return [number for span in ranges for number in span]


def output_number(text: str) -> int:
    """Parse the `-o` of CANN's command lines, which in all other commands names a folder."""
    try:
        return index(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}: here -o chooses a tensor, and -out the folder") from None

"""Kinds of argument that several commands take."""

import argparse
import math
import re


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


def number_ranges(text: str) -> list[range]:
    """Parse ranks or steps, such as `0,2,4-7`. The word `all` gives no range, which selects every number."""
    ranges = []
    for part in [] if text == "all" else text.strip("[]").split(","):
        if not (found := re.fullmatch(" *([0-9]{1,18}) *(?:- *([0-9]{1,18}) *)?", part)):
            raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0,2,4-7, or all")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
        if not ranges[-1]:
            raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0,2,4-7: a range runs backwards")
    return ranges

"""Describes a pair of jobs, and what a comparison of them should say."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    target: Any  # a job, which has a `name` and a `dtype`
    bench: Any
    accept: str = ""  # searched for in the first finding's call and in the modules around it; a clean pair has none
    rank: int | None = None  # the target's rank at fault, where there is only one
    forks: bool = False  # the two sides generate different tokens

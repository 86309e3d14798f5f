"""Describes a pair of jobs, and what a comparison of them should say."""

from dataclasses import dataclass

from layouts.job import Job


@dataclass(frozen=True)
class Case:
    target: Job
    bench: Job
    accept: str = ""  # searched for in the first finding's call and in the modules around it; a clean pair has none
    rank: int | None = None  # the target's rank at fault, where there is only one
    forks: bool = False  # the two sides generate different tokens


def jobs_of(cases, names):
    return list(dict.fromkeys(job for name in names for job in (cases[name].target, cases[name].bench)))

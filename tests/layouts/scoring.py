"""Compares a recorded pair with msprobe, and holds the answer against the truth."""

import os
import re
import subprocess
import sys
from enum import Enum
from pathlib import Path

import msprobe
from layouts.case import jobs_of
from layouts.cases import CASES

TASKS = ("tensor", "statistics")


class Outcome(Enum):
    CLEAN = "clean"
    FALSE_ALARM = "FALSE ALARM"
    NAMED_FIRST = "named first"
    WRONG_CALL = "WRONG CALL"  # the verdict is `error`, but the first finding is not the culprit
    WRONG_RANK = "WRONG RANK"
    MISSED = "MISSED"


def record_cases(names, root, tasks=TASKS, level="mix"):
    """Record those of the cases' jobs that `root` lacks, in a new process, from which it is safe to fork."""
    if all((root / job.name / f"{task}-{level}").exists() for job in jobs_of(CASES, names) for task in tasks):
        return
    paths = os.pathsep.join(str(Path(module).resolve().parents[1]) for module in (__file__, msprobe.__file__))
    command = [sys.executable, "-m", "layouts.record_cases", root, level, ",".join(tasks), *names]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths, "MSPROBE_LOG_LEVEL": "3"}, check=True)


def score_case(case, root, task, level="mix"):
    """Return the outcome, and what msprobe said."""
    target, bench = (root / job.name / f"{task}-{level}" for job in (case.target, case.bench))
    try:
        comparison = msprobe.compare(target, bench, jobs=1)
    except Exception as error:  # a crash is a wrong answer, and must not cost the other cases theirs
        return Outcome.MISSED if case.accept else Outcome.FALSE_ALARM, f"raised {error!r}"
    first, answer = next(iter(comparison.findings), None), comparison.verdict.value
    if first:
        answer += f", {first.call} ({first.kind.value}, rank {first.rank})"
    elif comparison.incomplete:
        answer += f", {comparison.incomplete[0]}"
    if not case.accept:
        return Outcome.FALSE_ALARM if first or comparison.verdict == "error" else Outcome.CLEAN, answer
    if comparison.verdict != "error":
        return Outcome.MISSED, answer
    if not first or not any(re.search(case.accept, name) for name in (first.call, *first.modules)):
        return Outcome.WRONG_CALL, answer
    is_on_rank = case.rank is None or set(first.ranks or [first.rank]) == {case.rank}
    return Outcome.NAMED_FIRST if is_on_rank else Outcome.WRONG_RANK, answer

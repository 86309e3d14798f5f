"""Compares each pair with msprobe, and holds the answer against the truth."""

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from benchmarks.verdicts.pairs import Pair, Selection, Truth

import msprobe


class Outcome(Enum):
    CLEAN = "clean"
    FALSE_ALARM = "FALSE ALARM"
    NAMED_FIRST = "named first"
    WRONG_CALL = "WRONG CALL"  # the verdict is `error`, but the first finding is not the culprit
    MISSED = "MISSED"


class Score(NamedTuple):
    name: str
    task: str
    truth: Truth
    outcome: Outcome
    answer: str  # what msprobe said

    def __str__(self) -> str:
        expected = f"; expected {self.truth.accept[0]}" if self.outcome is Outcome.WRONG_CALL else ""
        return f"{self.name:54} {self.task:10} {self.outcome.value:11} {self.answer}{expected}"


def record_pair(pair: Pair, selection: Selection, root: Path) -> Path:
    """Record the pair into a folder of `root`, unless it is there already."""
    folder = root / _folder_name(pair, selection)
    if not (folder / "truth.json").exists():  # written last, so that a stopped recording is made again
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        pair.record(folder).save(folder)
    return folder


def score_pair(pair: Pair, selection: Selection, keep: Path | None = None) -> Score:
    """Record the pair, unless `keep` already holds it, and score it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = record_pair(pair, selection, keep or Path(scratch))
        truth = Truth.load(folder)
        return Score(pair.name, pair.task, truth, *_judge(folder, truth))


def _folder_name(pair: Pair, selection: Selection) -> str:
    level = "" if selection.level == "mix" else f"-{selection.level}"
    seed = f"-seed{selection.seed}" if selection.seed else ""
    return f"{pair.name}-{pair.task}{level}{seed}{'-control' if selection.has_control else ''}"


def _judge(folder: Path, truth: Truth) -> tuple[Outcome, str]:
    try:
        comparison = msprobe.compare(folder / "target", folder / "bench", jobs=1, control=list(folder.glob("control")))
    except Exception as error:  # a crash is a wrong answer, and must not cost the other cases theirs
        return Outcome.MISSED if truth.accept else Outcome.FALSE_ALARM, f"raised {error!r}"
    first = next(iter(comparison.findings), None)
    answer = comparison.verdict.value + (f", {first.call} ({first.kind.value})" if first else "")
    answer += "".join(f"; {sentence}" for sentence in comparison.controls if " was not used" in sentence)
    if not truth.accept:
        return Outcome.FALSE_ALARM if first or comparison.verdict == "error" else Outcome.CLEAN, answer
    if comparison.verdict != "error":
        return Outcome.MISSED, answer
    is_culprit = (
        first is not None
        and any(re.search(pattern, first.call) for pattern in truth.accept)
        and truth.step in (None, first.step)
        and truth.rank in (None, first.rank)
    )
    return Outcome.NAMED_FIRST if is_culprit else Outcome.WRONG_CALL, answer


def describe_totals(scores: list[Score]) -> list[str]:
    """A line for each task, and another for its subtle faults."""
    lines = []
    for task in sorted({score.task for score in scores}):
        counts = _count(score for score in scores if score.task == task and not score.truth.is_subtle)
        alarms = counts[Outcome.FALSE_ALARM]
        lines.append(f"{task}: false alarms {alarms} of {alarms + counts[Outcome.CLEAN]}; {_describe_faults(counts)}")
        if subtle := _count(score for score in scores if score.task == task and score.truth.is_subtle):
            lines.append(f"{task}, subtle faults: {_describe_faults(subtle)}")
    return lines


def _count(scores: Iterable[Score]) -> Counter[Outcome]:
    return Counter(score.outcome for score in scores)


def _describe_faults(counts: Counter[Outcome]) -> str:
    named, wrong, missed = counts[Outcome.NAMED_FIRST], counts[Outcome.WRONG_CALL], counts[Outcome.MISSED]
    return f"named first {named} of {named + wrong + missed}; wrong calls {wrong}; missed {missed}"

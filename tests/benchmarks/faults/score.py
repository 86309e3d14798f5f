"""Score `msprobe.compare` on the cases that record.py wrote."""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import msprobe


class Score(NamedTuple):
    faulty: bool
    right: bool
    right_kind: bool  # counts only for the right culprit
    answer: str


def score_case(folder: Path, truth: dict) -> Score:
    faulty = bool(truth["accept"])
    try:
        comparison = msprobe.compare(folder / "target", folder / "bench")
    except Exception as error:  # a crash is a wrong answer, and must not cost the other cases theirs
        return Score(faulty, False, False, f"raised {error!r}")
    if not comparison.findings:
        right = not faulty and comparison.verdict != "error"
        return Score(faulty, right, False, f"no finding, verdict {_word(comparison.verdict)}")
    first = comparison.findings[0]
    right = (
        first.call in truth["accept"]
        and first.step == truth["step"]
        and (truth["ranks"] == 1 or first.rank == truth["rank"])
    )
    kind = _word(first.kind)
    return Score(faulty, right, right and kind in truth["kinds"], _describe(first.call, first.step, first.rank, kind))


def _word(member: object) -> object:
    return getattr(member, "value", member)


def _describe(call: str, step: int | None, rank: int | None, kind: object) -> str:
    return f"{call} (step {step}, rank {rank}): {kind}"


def report_line(score: Score, truth: dict) -> str:
    perfect = score.right_kind if score.faulty else score.right
    mark = "ok" if perfect else "KIND" if score.right else "WRONG"
    line = f"{mark:6}{truth['case']:30}{score.answer}"
    if score.faulty and not perfect:
        line += f"; expected {_describe(truth['accept'][0], truth['step'], truth['rank'], ' | '.join(truth['kinds']))}"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="ROOT")
    root = parser.parse_args().root
    scores = []
    for file in sorted(root.glob("*/truth.json")):
        truth = json.loads(file.read_text())
        scores.append(score_case(file.parent, truth))
        print(report_line(scores[-1], truth), flush=True)
    if not scores:
        parser.error(f"{root} holds no CASE/truth.json; run record.py first")

    faults = [score for score in scores if score.faulty]
    clean = [score for score in scores if not score.faulty]
    print(f"\nclean, no alarm:   {sum(score.right for score in clean)} of {len(clean)}")
    print(f"culprit first:     {sum(score.right for score in faults)} of {len(faults)}")
    print(f"culprit and kind:  {sum(score.right_kind for score in faults)} of {len(faults)}")
    print(f"right, all cases:  {sum(score.right for score in scores)} of {len(scores)}")


if __name__ == "__main__":
    main()

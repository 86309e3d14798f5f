"""A seeded draw of the generated operator faults, so that no change lowers the hit rate unseen.

`python tests/benchmarks/verdicts/score.py operators CASE --task TASK --keep DIR` repeats a case that fails here.
"""

import logging
import random

import pytest

pytest.importorskip("torch", minversion="2.4")  # one of the operators is a `torch.library.custom_op`

from benchmarks.verdicts.operators.cases import list_pairs
from benchmarks.verdicts.operators.faults import SUBTLE_FAULTS
from benchmarks.verdicts.operators.table import OPERATORS
from benchmarks.verdicts.pairs import Selection
from benchmarks.verdicts.scoring import Outcome, score_pair

pytestmark = pytest.mark.slow

OPERATOR_COUNTS = {"tensor": 6, "statistics": 24}  # each comparison of tensors starts a worker process
LEAST_NAMED_FIRST = {"tensor": 0.9, "statistics": 0.9}  # as a share of the gross faults


@pytest.fixture(scope="module", params=OPERATOR_COUNTS)
def scores(request):
    task = request.param
    selection = Selection(tuple(random.Random(task).sample(sorted(OPERATORS), OPERATOR_COUNTS[task])), task)
    pairs = [pair for pair in list_pairs(selection) if pair.name.rpartition(".")[2] not in SUBTLE_FAULTS]
    logging.disable(logging.INFO)  # or a failure is buried under a line for each recording
    try:
        return [score_pair(pair, selection) for pair in pairs]
    finally:
        logging.disable(logging.NOTSET)


def lines_with(outcome, scores):
    return [str(score) for score in scores if score.outcome is outcome]


def test_no_gross_fault_is_missed(scores):
    assert lines_with(Outcome.MISSED, scores) == []


def test_no_clean_run_raises_an_alarm(scores):
    assert lines_with(Outcome.FALSE_ALARM, scores) == []


def test_most_culprits_are_named_first(scores):
    faults = [score for score in scores if score.truth.accept]

    share = len(lines_with(Outcome.NAMED_FIRST, faults)) / len(faults)

    assert share >= LEAST_NAMED_FIRST[faults[0].task], "\n".join(lines_with(Outcome.WRONG_CALL, faults))

"""Holding a mixture of experts to the few tokens whose choice of experts rounding has tipped.

After such a tie the experts get other rows, so that none of their calls can be compared. But the module around the
router puts the tokens back in their order, and only the tipped ones may differ there.
"""

import math
from collections.abc import Iterator
from itertools import chain

from msprobe.comparison.results import CallPair, Cause, Kind, Row, Verdict
from msprobe.core.statistics.sample import SIZE as SAMPLE_SIZE
from msprobe.diagnosis.checks.one_sided import fail_together
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.noise.operands import Operand, operand_of
from msprobe.diagnosis.tolerances import CLEAR, GROSS, MARGIN, SKETCH_SPREAD, TIPPED_TOKEN_ERROR
from msprobe.dump.model import Phase, Role, Tensor

_TIES = ("tipped_by_rounding", "size_after_unseen_ties", "after_a_hidden_tie")


def judge_routed_modules(sides: Sides) -> None:
    """Fail the first mixture whose result differs by more than the tokens that its router sent elsewhere explain."""
    for pair, row, reason in chain(sides.wrong_mixtures, _too_far_off(sides)):
        if row.verdict is Verdict.ERROR:
            return  # the later layers inherit its error
        if row.cause and row.cause.rule in _TIES:
            place = sides.calls.index(pair), pair, row
            fail_together(sides, [place], Kind.UNEXPLAINED, reason, "judge_routed_modules")
            return


def _too_far_off(sides: Sides) -> Iterator[tuple[CallPair, Row, str]]:
    """Yield the modules whose whole error is too large for the number of ties. This needs no tensors or row sums."""
    for tie in [cause for cause in sides.table.causes if cause.rule == "tipped_by_rounding"]:
        indices = tie.row.target.content
        if type(indices) is not Tensor or len(indices.shape) < 2 or operand_of(tie.row):
            continue
        tokens = math.prod(indices.shape[:-1])
        if tie.call.phase is not Phase.FORWARD or not (found := next(_modules_around(sides, tie, tokens), None)):
            continue
        pair, given, row, result = found
        share = min(_most_tipped(tie.row, indices) / tokens, 1.0)
        allowed = TIPPED_TOKEN_ERROR * math.sqrt(share) + MARGIN * CLEAR * (given.error + result.dtype.epsilon)
        error = min(result.deviation.relative_l2, result.deviation.local or math.inf)  # one huge token must not decide
        if error > max(allowed, GROSS):
            reason = (
                f"relative error {error:.1e}, where its input and the tokens that {tie.call.name} "
                f"sent to other experts explain {allowed:.1e}"
            )
            yield pair, row, reason


def _modules_around(sides: Sides, tie: Cause, tokens: int) -> Iterator[tuple[CallPair, Operand, Row, Operand]]:
    """Give the enclosing modules that return as many tokens as they take, innermost first, with input and result."""
    seen = set()
    name = tie.call.parent
    while name in sides.by_name and name not in seen:
        seen.add(name)
        pair = sides.by_name[name]
        floats = [(row, operand) for row in pair.rows if (operand := operand_of(row))]
        given = next((operand for row, operand in floats if row.target.role is Role.INPUT), None)
        for row, result in floats:
            is_like_input = given and result.shape == given.shape and math.prod(result.shape[:-1]) == tokens
            if given and is_like_input and row.target.role is Role.OUTPUT and row.cause:
                yield pair, given, row, result
        name = pair.target.parent


def _most_tipped(row: Row, indices: Tensor) -> float:
    """Return how many of the indices differ at most."""
    deviation, count = row.deviation, math.prod(indices.shape)
    if deviation is None or deviation.is_partial:
        return count
    if not deviation.estimated:
        return deviation.differing
    seen = deviation.differing * min(SAMPLE_SIZE / count, 1.0)
    by_sample = (seen + 3 * math.sqrt(seen) + 3) * max(count / SAMPLE_SIZE, 1.0)
    return min(by_sample, SKETCH_SPREAD * count * deviation.rms**2)  # each wrong index is off by 1 at least

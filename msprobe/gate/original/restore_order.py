"""Putting the calls of a table that was sorted back into an order in which they can have run."""

from collections import defaultdict
from collections.abc import Sequence

from msprobe.comparison.results import CallPair, Row
from msprobe.dump.model import Phase, Role, Tensor

_PASSES = {Phase.FORWARD: 0, Phase.SAVED: 0, Phase.BACKWARD: 1, Phase.PARAMETER_GRADIENTS: 2}


def is_sorted(calls: Sequence[CallPair], row_names: Sequence[str]) -> bool:
    """Say whether the rows, whose names are given from top to bottom, have left the order of the run."""
    if [row.target.name for pair in calls for row in pair.rows] != list(row_names):
        return True
    if any(pair.rows[0].target.role is Role.OUTPUT is not pair.rows[-1].target.role for pair in calls):
        return True
    names = [name.lower() for name in row_names]
    return len(calls) > 2 and names == sorted(names)


def restore_order(calls: Sequence[CallPair]) -> list[CallPair]:
    """Put each call after those that gave its inputs. Otherwise errors grow along a run, so small ones go first."""
    by_error = sorted(calls, key=_likely_position)
    producers: defaultdict[object, list[CallPair]] = defaultdict(list)
    for pair in by_error:
        pair.rows.sort(key=lambda row: (list(Role).index(row.target.role), _is_keyword(row), row.target.slot))
        pair.target.values = [row.target for row in pair.rows]
        for extremes in _tensor_extremes(pair, of_results=True) - _tensor_extremes(pair, of_results=False):
            producers[extremes].append(pair)

    ordered, seen = [], set()
    unfinished = [(pair, False) for pair in reversed(by_error)]
    while unfinished:
        pair, is_ready = unfinished.pop()
        if is_ready:
            ordered.append(pair)
        elif id(pair) not in seen:
            seen.add(id(pair))
            # A module gives what a call inside it made, and ends after that call.
            needed = _tensor_extremes(pair, of_results=False) | (
                _tensor_extremes(pair, True) if pair.target.is_module else set()
            )
            earlier = [producers[extremes][0] for extremes in needed if producers[extremes]]
            earlier = [producer for producer in earlier if _PASSES[producer.target.phase] <= _PASSES[pair.target.phase]]
            unfinished += [
                (pair, True),
                *((producer, False) for producer in sorted(earlier, key=_likely_position)[::-1]),
            ]
    return ordered


def _likely_position(pair: CallPair) -> tuple[int, bool, float, int, str]:
    call = pair.target
    errors = [row.deviation.relative_l2 for row in pair.rows if row.deviation and row.target.role is Role.INPUT]
    return _PASSES[call.phase], call.is_module, max(errors, default=0.0), -len(call.operator), call.name


def _is_keyword(row: Row) -> bool:
    return not row.target.slot.partition(".")[2][:1].isdecimal()


def _tensor_extremes(pair: CallPair, of_results: bool) -> set[object]:
    tensors = (row.target.content for row in pair.rows if (row.target.role is Role.OUTPUT) == of_results)
    return {(tensor.max, tensor.min) for tensor in tensors if type(tensor) is Tensor and tensor.max is not None}

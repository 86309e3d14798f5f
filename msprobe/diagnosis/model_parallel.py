"""The error that reaches a rank through collectives that have no record: those of DTensor, and all at level L0.

Ranks that split one model run the same calls on the same data, with other weights. Where a fault shows in a row of one
of them, a collective may have brought it to the same row of the others.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msprobe.comparison.results import Row, Table, Verdict
from msprobe.diagnosis.dataflow.traces import Trace
from msprobe.diagnosis.reductions.replicas import SharedTensor, identity
from msprobe.diagnosis.tolerances import CLEAR, MARGIN
from msprobe.dump.model import Role, Tensor

_MAX_ROWS = 50_000  # a rank needs only the first of them, and then passes the error on by itself


class _Shown(NamedTuple):
    trace: Trace
    weights: int  # of the rank that showed it
    tensors: tuple[int, ...]


ShownRows = dict[tuple[int, str], _Shown]  # by the bench's data and the row's name
IsFirm = Callable[[Trace], bool]  # whether a trace's cause is one that will not be judged again


def merge_shown(known: ShownRows, rows: ShownRows, is_firm: IsFirm) -> None:
    """Add rows that have inherited a fault. Of each, the first with a firm cause is kept."""
    for key, shown in rows.items():
        if not is_firm(known[key].trace) if key in known else len(known) < _MAX_ROWS:
            known[key] = shown


class ModelParallelRanks:
    def __init__(self, table: Table, tensors: Iterable[SharedTensor], known: ShownRows, is_firm: IsFirm) -> None:
        self._shown, self._is_firm = known, is_firm
        self.own: ShownRows = {}  # what this rank has added
        # The identities of the bench's first input and of its weights, on this rank.
        inputs = (row.bench.content for row in table.rows() if row.bench and row.bench.role is Role.INPUT)
        self._data = next((identity(tensor) for tensor in inputs if type(tensor) is Tensor and tensor.shape), 0)
        self._weights = hash(tuple(identity(each.bench) for each in tensors if each.is_weight))

    def show(self, row: Row, trace: Trace) -> None:
        """Note a row that has inherited a fault."""
        cause = trace.carried[0].cause
        if cause.row is row or cause.verdict is not Verdict.ERROR or trace.error <= CLEAR * trace.noise:
            return
        rows = {(self._data, row.target.name): _Shown(trace, self._weights, _tensors(row))}
        merge_shown(self._shown, rows, self._is_firm)
        merge_shown(self.own, rows, self._is_firm)

    def find(self, row: Row, error: float) -> Trace | None:
        """Return the same row of another part of the model, if its fault is large enough to account for `error`."""
        shown = self._shown.get((self._data, row.target.name))
        if shown is None or not self._is_firm(shown.trace) or error > MARGIN * CLEAR * shown.trace.error:
            return None
        return shown.trace if shown.weights != self._weights or shown.tensors == _tensors(row) else None


def _tensors(row: Row) -> tuple[int, ...]:
    contents = (value.content for value in (row.target, row.bench) if value)
    return tuple(identity(tensor) for tensor in contents if type(tensor) is Tensor)

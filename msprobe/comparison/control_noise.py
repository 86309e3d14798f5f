"""The noise that control runs show in each tensor of the bench: keeping it, and giving it to the target's rows."""

import pickle
import tempfile
import weakref
from pathlib import Path

from msprobe.comparison.results import Noise, Row, Table
from msprobe.core.dtypes import coarser
from msprobe.dump.model import Dump, Tensor, dtype_of

Noises = dict[str, Noise]  # by the bench's name for the tensor


def noise_of(row: Row, control: Dump) -> Noise | None:
    """Return what a row of a control against the bench shows of rounding, or None if it shows nothing.

    A tensor that equals the bench's shows only that the two runs rounded it alike.
    """
    tensor, bench, deviation = row.target.content, row.bench and row.bench.content, row.deviation
    if type(tensor) is not Tensor or type(bench) is not Tensor or deviation is None or row.unreadable:
        return None
    dtype = coarser(dtype_of(tensor), dtype_of(bench))
    if dtype.is_exact or deviation.is_partial or deviation.nonfinite_mismatches or not deviation.rms:
        return None
    return Noise(deviation, tensor, max(dtype.epsilon, control.jitter.epsilon if control.jitter else 0.0))


def give_noises(table: Table, controls: list[Noises]) -> None:
    """Give each row the largest noise that a control shows in its bench tensor."""
    for row in table.rows():
        if (
            row.bench
            and row.deviation
            and (found := [own[row.bench.name] for own in controls if row.bench.name in own])
        ):
            row.noise = max(found, key=lambda noise: noise.deviation.rms)


class KeptNoises:
    """The noises of one control, for each dump file of the bench. They wait on disk, since ranks can be many."""

    def __init__(self) -> None:
        self._offsets: dict[Path | None, int] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, bench: Path, noises: Noises) -> None:
        self._offsets[bench] = self._file.seek(0, 2)
        pickle.dump(noises, self._file, pickle.HIGHEST_PROTOCOL)

    def get(self, bench: Path | None) -> Noises:
        if (offset := self._offsets.get(bench)) is None:
            return {}
        self._file.seek(offset)
        noises: Noises = pickle.load(self._file)  # our own nameless file, never a user's
        return noises

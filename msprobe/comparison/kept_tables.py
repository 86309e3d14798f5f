"""Keeping a run's tables for later: in memory up to a limit, and then in a temporary file."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

from msprobe.comparison.results import Table

_ROWS_IN_MEMORY = 10_000


class KeptTables:
    def __init__(self) -> None:
        self._kept: list[tuple[tuple[int, int], Table | int]] = []  # the table, or where it begins in the file
        self._rows = 0
        self._file: IO[bytes] | None = None

    def add(self, table: Table) -> None:
        self._rows += table.summary.rows.total()
        place = table.place.step or 0, table.place.rank or 0
        if self._rows <= _ROWS_IN_MEMORY or not table.place.label:
            self._kept.append((place, table))
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._kept.append((place, self._file.tell()))
        pickle.dump(table, self._file, pickle.HIGHEST_PROTOCOL)

    def __iter__(self) -> Iterator[Table]:
        """Yield the tables by step and rank, which need not be the order in which they were added."""
        for _, kept in sorted(self._kept, key=lambda entry: entry[0]):
            if isinstance(kept, Table):
                yield kept
            elif self._file:
                self._file.seek(kept)
                yield pickle.load(self._file)  # our own nameless file, never a user's

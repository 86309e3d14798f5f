"""Reading the CSV files of `TrainerMon` and `TrainerMonitorV2` as curves. They hold norms, and no sketches."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.core.errors import UserError
from msprobe.dump.curves.model import Block, Channel, ChannelKey, Description, Numbers, Quantity, Steps
from msprobe.dump.names import without_wrappers
from msprobe.formats.monitor_folders import list_tables
from msprobe.formats.monitor_rows import MonitorRow, read_monitor_rows

# By a file's kind, or by the `scope` of a row of `TrainerMonitorV2`.
_PARAMETER_QUANTITIES = {
    "param_origin": Quantity.WEIGHT,
    "grad_reduced": Quantity.GRADIENT,
    "reduced": Quantity.GRADIENT,
    "exp_avg": Quantity.STATE,
    "exp_avg_sq": Quantity.STATE,
}
_READ_KINDS = frozenset({"actv", "module", "weight_grad", "optimizer", "param", *_PARAMETER_QUANTITIES})
# For a folder without any of those, the column that is compared in place of a norm. The other features are too noisy.
_FEATURE_COLUMNS = {"attention_hook": "entropy", "moe_router_logit_hook": "per_token_expert_entropy", "other": "mean"}
_MODULE_VALUE = re.compile(r"(?P<module>.*)\.(?P<side>input|output)(?:[._](?P<place>[0-9]+))?")
_DEFAULT_PLACES = 6  # of the decimal places that mindstudio-probe's `TrainerMon` writes
_TELLING_COUNT = 20  # so many different norms do not all end in a zero by chance


class _Source(NamedTuple):
    """A channel as a file names it."""

    chunk: int
    key: ChannelKey


class _Cells(NamedTuple):
    """What one table holds of some steps. Each array has an entry for each step and source."""

    steps: Steps
    sources: Steps
    norms: Numbers
    elements: Numbers
    calls: Numbers


class TableCurves:
    """The `Curves` of one rank's folders, from the oldest on. A later one replaces all steps from its first on."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._sources: dict[_Source, tuple[int, MonitorRow]] = {}  # each with its number and its first row
        self._large_norms: set[float] = set()
        self._has_fine_norms = False
        cells: list[_Cells] = []
        omissions = []
        for folder in folders:
            tables = list_tables(folder)
            kinds = _READ_KINDS if any(table.kind in _READ_KINDS for table in tables) else _FEATURE_COLUMNS
            own = [self._read_table(table.path, table.kind) for table in tables if table.kind in kinds]
            first = min((each.steps.min() for each in own if each.steps.size), default=math.inf)
            if any((each.steps >= first).any() for each in cells):
                omissions.append(f"{folder.name} replaces the steps of earlier folders from step {first} on")
                cells = [_Cells(*(array[each.steps < first] for array in each)) for each in cells]
            cells += own
        if not any(each.steps.size for each in cells):
            cause = f"{folders[-1]} holds no norms of outputs, gradients, parameters or moments"
            raise UserError(cause, 'monitor with "wg_distribution" or "weight_grad", and with "norm" among the "ops"')
        steps, channels = self._fill(_Cells(*map(np.concatenate, zip(*cells, strict=True))))
        has_sizes = not any(row.scope for _, row in self._sources.values())
        self.description = Description(
            folders[-1], steps, channels, has_sketches=False, has_sizes=has_sizes, omissions=omissions
        )
        self.description.resolution = self._resolution()

    def read(self, steps: Steps) -> Block:
        at, count = np.searchsorted(self.description.steps, steps), len(steps)
        norms, no_settings = self._norms[at], np.zeros((count, 0))
        no_sketches = np.zeros((*norms.shape, 0), np.float32)
        passes, is_skipped = self._passes[at], self._is_skipped[at]
        return Block(steps, self._elements[at], norms, no_sketches, no_settings, passes, np.ones(count), is_skipped)

    def _read_table(self, path: Path, kind: str) -> _Cells:
        """Pool the micro-batches of each step. Of a row that a resumed run has written again, the last one counts."""
        calls: dict[tuple[int, int], dict[int, tuple[float, int]]] = defaultdict(dict)
        column = _FEATURE_COLUMNS.get(kind, "norm")
        for row in read_monitor_rows(path):
            if column in row.values and (key := _key_of(row, kind)):
                number, _ = self._sources.setdefault(_Source(row.chunk, key), (len(self._sources), row))
                own, norm = calls[row.step, number], abs(row.values[column])
                # mindstudio-probe's `TrainerMonitorV2` does not number a module's calls.
                is_further = row.micro_step is None and (row.scope == "forward" or kind == "other")
                own[len(own) if is_further else row.micro_step or 0] = norm, math.prod(row.shape or ())
                self._note_digits(norm)
        steps, sources = np.array(list(calls), np.int64).reshape(-1, 2).T
        norms = [math.hypot(*(norm for norm, _ in own.values())) for own in calls.values()]
        elements = [min(sum(count for _, count in own.values()), 2**63) for own in calls.values()]
        counts = [len(own) for own in calls.values()]
        return _Cells(steps, sources, *(np.array(each, float) for each in (norms, elements, counts)))

    def _fill(self, cells: _Cells) -> tuple[Steps, list[Channel]]:
        """Lay the cells out by step and channel, and return both."""
        numbers = set(np.unique(cells.sources).tolist())
        sources = {source: entry for source, entry in self._sources.items() if entry[0] in numbers}
        channels: dict[ChannelKey, Channel] = {}
        key_of: dict[int, ChannelKey] = {}
        for (number, row), key in zip(sources.values(), _bare_keys(list(sources)), strict=True):
            key_of[number] = key
            # The norm of integers is itself rounded, so it cannot be held to equality as integers are.
            dtype = row.dtype if row.dtype and "float" in row.dtype else "float32"
            channels.setdefault(key, Channel(key, dtype, shape=row.shape or ()))
        places = {key: place for place, key in enumerate(channels)}
        columns = np.array([places[key_of[number]] for number in cells.sources.tolist()])
        steps, rows = np.unique(cells.steps, return_inverse=True)
        self._norms, self._elements, calls = np.zeros((3, len(steps), len(channels)))
        self._norms[rows, columns], self._elements[rows, columns] = cells.norms, cells.elements
        calls[rows, columns] = cells.calls

        def having(*quantities: Quantity) -> list[int]:
            return [place for key, place in places.items() if key.quantity in quantities]

        self._passes = calls[:, (having(Quantity.BATCH) or having(Quantity.OUTPUT))[:1]].sum(1)
        # An update with NaN spoils the weights for good. If later gradients are finite, a scaler has skipped it.
        is_finite = np.isfinite(self._norms[:, having(Quantity.GRADIENT)].sum(1))
        self._is_skipped = ~is_finite & np.logical_or.accumulate(is_finite[::-1])[::-1]
        # The files of a step are written one after the other, so the last step may lack some.
        has = [self._elements[-2:, having(quantity)].sum(1) for quantity in Quantity]
        is_unfinished = len(steps) > 1 and any(earlier and not last for earlier, last in has)
        return steps[:-1] if is_unfinished else steps, list(channels.values())

    def _note_digits(self, norm: float) -> None:
        self._has_fine_norms |= math.isfinite(norm) and round(norm, _DEFAULT_PLACES) != norm
        if 0.1 <= norm < math.inf and len(self._large_norms) < _TELLING_COUNT:
            self._large_norms.add(norm)

    def _resolution(self) -> float:
        """Return the last decimal place of the norms, which `ndigits` or a spreadsheet may have made coarser."""
        for places in range(_DEFAULT_PLACES) if len(self._large_norms) == _TELLING_COUNT else ():
            if all(round(norm, places) == norm for norm in self._large_norms):
                return 10.0**-places
        return 0.0 if self._has_fine_norms else 10.0**-_DEFAULT_PLACES


def _key_of(row: MonitorRow, kind: str) -> ChannelKey | None:
    """Return the channel of a row, or None for one that is not compared, such as a module's input."""
    if kind == "other":  # of all parameters together, since a few signs change that of a small one by much
        return ChannelKey(Quantity.STATE, "", "mg_direction") if row.shape == () else None
    if kind in _FEATURE_COLUMNS:
        return ChannelKey(Quantity.OUTPUT, f"{row.name}.{_FEATURE_COLUMNS[kind]}")
    place = row.scope or kind
    if place in ("actv", "forward") and (match := _MODULE_VALUE.fullmatch(row.name)):
        number = int(match["place"] or 0)
        if match["side"] == "input":
            return None if match["module"] else ChannelKey(Quantity.BATCH, f"input_{number}")
        return None if number else ChannelKey(Quantity.OUTPUT, match["module"])
    if (quantity := _PARAMETER_QUANTITIES.get(place)) is not Quantity.STATE:
        return ChannelKey(quantity, row.name) if quantity else None
    if row.scope:
        return ChannelKey(quantity, row.name.removesuffix(f".{place}"), place)
    return ChannelKey(quantity, row.name, f"{place} before the update")


def _bare_keys(sources: list[_Source]) -> Iterator[ChannelKey]:
    """Name the channels as `msprobe.pytorch.monitor` does: without wrappers, and by chunk if there are several."""
    has_chunks = any(source.chunk for source in sources)
    for chunk, key in sources:
        name = without_wrappers(key.name)
        yield key._replace(name=f"{chunk}.{name}".rstrip(".") if has_chunks else name)

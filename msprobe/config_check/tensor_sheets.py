"""The sheets `dataset` and `weights`, which compare the statistics of each forward call's inputs and parameters."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msprobe.comparison.results import Verdict
from msprobe.config.setups.pack import Pack
from msprobe.config_check.sheet import Entry, Sheet
from msprobe.formats.tables.cell_types import Cell, Flag

STATISTICS = ("max", "min", "mean", "norm")
# mindstudio-probe sums in float32, on the device and in the device's order. This is far above what that costs.
_ROUNDING = 1e-4
_DIFFERENCES = ",".join(f"{name}_relative_diff" for name in STATISTICS)


class _Summary(NamedTuple):
    statistics: list[float]
    sketch: list[float] | None  # only msprobe's packs have one, and only it sees the order of the elements
    is_whole: bool  # integers, such as token ids, have no rounding


def statistics_member(kind: str, step: int, rank: int) -> str:
    return f"{kind}/step{step}/rank{rank}/{kind.removesuffix('s')}.json"


def sketches_member(statistics: str) -> str:
    return f"msprobe/sketches/{statistics}"


def tensor_sheet(kind: str, target: Pack, bench: Pack, notes: list[str]) -> Sheet | None:
    """Compare `dataset` or `weights` in the steps and ranks that both packs have. The others go into `notes`."""
    places = [_places(kind, pack) for pack in (target, bench)]
    shared = sorted(places[0] & places[1])
    if places[0] != places[1]:
        notes.append(f"{kind}: only one pack has {len(places[0] ^ places[1]):,} of the forward calls")
    entries = []
    for step, rank in shared:
        ours, theirs = (_summaries(pack, statistics_member(kind, step, rank)) for pack in (target, bench))
        # Two right trainings round their updates differently, so later weights may part a little.
        is_trained = kind == "weights" and step > shared[0][0]
        for name in theirs | ours:
            equal, cells, what = _compare(ours.get(name), theirs.get(name))
            verdict = Verdict.PASS if equal is Flag.TRUE else Verdict.WARNING if is_trained else Verdict.ERROR
            entries.append(
                Entry((step, rank, name, equal, *cells), verdict, f"{name} {what} in step {step}, rank {rank}")
            )
    title = "weight_name" if kind == "weights" else "tag"
    return Sheet(kind, f"step,rank,{title},equal,{_DIFFERENCES}", entries) if shared else None


def _places(kind: str, pack: Pack) -> set[tuple[int, int]]:
    found = (re.fullmatch(rf"{kind}/step([0-9]{{1,9}})/rank([0-9]{{1,9}})/\w+\.json", name) for name in pack.members)
    return {(int(place[1]), int(place[2])) for place in found if place}


def _summaries(pack: Pack, member: str) -> dict[str, _Summary]:
    sketches, summaries = pack.load(sketches_member(member)), {}
    try:
        for name, leaf in _tensors_in(pack.load(member), ""):
            extra = sketches.get(name, {})
            sketch = [float(number) for number in extra["sketch"]] if extra else None
            summaries[name] = _Summary([float(leaf[key]) for key in STATISTICS], sketch, bool(extra.get("is_whole")))
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
        raise pack.damaged(member) from None
    return summaries


def _tensors_in(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value.keys() >= set(STATISTICS):
            yield prefix + key, value
        elif isinstance(value, dict):
            yield from _tensors_in(value, f"{prefix}{key}.")


def _compare(target: _Summary | None, bench: _Summary | None) -> tuple[Cell, list[Cell], str]:
    """Return the cell `equal`, the four relative differences, and the words for a difference."""
    if target is None or bench is None:
        side = "bench" if target is None else "cmp"
        return f"only {side} have", [""] * 4, f"is only in the {side} pack"
    pairs = list(zip(target.statistics, bench.statistics, strict=True))
    ratios = [abs(ours - theirs) / abs(theirs) if theirs else math.nan for ours, theirs in pairs]
    cells: list[Cell] = [ratio if math.isfinite(ratio) else "" for ratio in ratios]
    if not _have_same_statistics(target, bench):
        return Flag.FALSE, cells, "differs"
    if not _have_same_sketch(target, bench):
        return Flag.FALSE, cells, "has the same statistics and other elements, or another order,"
    return Flag.TRUE, cells, ""


def _have_same_statistics(target: _Summary, bench: _Summary) -> bool:
    # A mean's terms cancel, so its rounding goes by the size of the elements.
    largest = max((abs(number) for number in bench.statistics[:2] if math.isfinite(number)), default=0.0)
    floors = 0.0, 0.0, _ROUNDING * largest, 0.0
    return all(
        math.isclose(ours, theirs, rel_tol=_ROUNDING, abs_tol=floor) or (math.isnan(ours) and math.isnan(theirs))
        for ours, theirs, floor in zip(target.statistics, bench.statistics, floors, strict=True)
    )


def _have_same_sketch(target: _Summary, bench: _Summary) -> bool:
    if target.sketch is None or bench.sketch is None:
        return True
    allowed = 0.0 if target.is_whole and bench.is_whole else _ROUNDING * math.hypot(*bench.sketch)
    return len(target.sketch) == len(bench.sketch) and not math.dist(target.sketch, bench.sketch) > allowed

"""The sheet `random`, which compares how often each line of a script drew random numbers."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msprobe.comparison.results import Verdict
from msprobe.config.setups.pack import DESCRIPTION, Pack
from msprobe.config_check.sheet import Entry, Sheet
from msprobe.core.credentials import mask_source
from msprobe.core.text import counted, natural_order
from msprobe.dump.frames import user_frame
from msprobe.formats.tables.cell_types import CellRow, Flag

_COLUMNS = "op,rank,bench_stack,cmp_stack,bench_count,cmp_count,check_result"
_COUNTED_BY_ORIGINAL = re.compile(
    r"random\.(random|randint|uniform|choice)|np\.random\.(rand|randint|choice|normal)|mindspore\..*"
    r"|torch\.(rand(int|n)?(_like)?|manual_seed)|torch\.Tensor\.(exponential|geometric|log_normal|cauchy)_"
)


class _Site(NamedTuple):
    """The script's line that drew. Its file and number are left out, as they differ between two copies of a script."""

    operator: str
    function: str
    code: str


class _Draws(NamedTuple):
    calls: int
    stack: str


_NO_DRAWS = _Draws(0, "no match stack")


def random_sheet(target: Pack, bench: Pack) -> Sheet | None:
    shared = [name for name in target.members.keys() & bench.members if re.fullmatch(r"random/rank\d{1,9}\.json", name)]
    counts_all = DESCRIPTION in target.members and DESCRIPTION in bench.members
    entries = []
    for member in sorted(shared, key=natural_order):
        rank = int(re.sub(r"\D", "", member))
        for site, ours, theirs in _paired(_read_sites(target, member), _read_sites(bench, member)):
            if counts_all or _COUNTED_BY_ORIGINAL.fullmatch(site.operator):
                is_equal = ours.calls == theirs.calls
                cells: CellRow = site.operator, rank, theirs.stack, ours.stack, theirs.calls, ours.calls, Flag(is_equal)
                sentence = f"{site.operator} has {counted(ours.calls, 'call')} against {theirs.calls:,}, at {site.code}"
                entries.append(Entry(cells, Verdict.PASS if is_equal else Verdict.ERROR, sentence))
    return Sheet("random", _COLUMNS, entries) if shared else None


def _paired(target: dict[_Site, _Draws], bench: dict[_Site, _Draws]) -> Iterator[tuple[_Site, _Draws, _Draws]]:
    """Pair equal lines, and then the other lines of one function in their order: a port edits some of them."""
    unpaired = [site for site in target if site not in bench]
    for site, theirs in bench.items():
        alike = (other for other in unpaired if (other.operator, other.function) == (site.operator, site.function))
        partner = site if site in target else next(alike, None)
        if partner in unpaired:
            unpaired.remove(partner)
        yield partner or site, target[partner] if partner else _NO_DRAWS, theirs
    yield from ((site, target[site], _NO_DRAWS) for site in unpaired)


def _read_sites(pack: Pack, member: str) -> dict[_Site, _Draws]:
    sites: dict[_Site, _Draws] = {}
    try:
        for operator, calls in pack.load(member).items():
            for call in calls:
                frames = [mask_source(frame) for frame in call["stack"]]
                own = user_frame(frames[::-1])
                site = _Site(operator, own.function, own.code) if own else _Site(operator, "", "")
                known = sites.get(site, _Draws(0, "\n".join(frames)))
                sites[site] = known._replace(calls=known.calls + int(call["count"]))
    except (TypeError, ValueError, LookupError):
        raise pack.damaged(member) from None
    return sites

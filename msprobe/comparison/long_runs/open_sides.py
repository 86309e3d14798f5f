"""Opening the two monitored runs of a request, and pairing their ranks."""

from typing import NamedTuple

from msprobe.comparison.long_runs.rank_pairs import RankPair, pair_ranks
from msprobe.comparison.request import Request
from msprobe.config.mappings import Matching
from msprobe.core.errors import UserError
from msprobe.core.text import as_ranges
from msprobe.dump.curves.find_runs import is_monitored_run, open_run
from msprobe.dump.curves.model import Quantity, Ranks
from msprobe.dump.read.later_runs import describe_later_run


class OpenedSides(NamedTuple):
    pairs: list[RankPair]
    absent: list[str]  # what should have been compared and cannot be
    unmatched: list[str]
    ranks: dict[str, Ranks]  # by `target` and `bench`


def open_sides(request: Request) -> OpenedSides:
    _refuse_what_needs_dumps(request)
    sides, absent, unmatched = [], [], []
    for side, path in (("target", request.target), ("bench", request.bench)):
        ranks, missing = open_run(path)
        if request.ranks:
            ranks = {rank: curves for rank, curves in ranks.items() if rank in request.ranks}
            missing = sorted(set(request.ranks) - set(ranks))
        if not ranks:
            raise UserError(
                f"{path} has no steps of {as_ranges('rank', missing)}", "choose among the ranks that it has"
            )
        absent += [f"the {side} has no steps of {as_ranges('rank', missing)}"] if missing else []
        omissions = dict.fromkeys(text for curves in ranks.values() for text in curves.description.omissions)
        unmatched += [f"the {side}: {text}" for text in omissions]
        sides.append(ranks)
    folders = {curves.description.path for ranks in sides for curves in ranks.values()}
    names_one_rank = request.target in folders or request.bench in folders
    are_whole_jobs = not (request.ranks or absent or names_one_rank)
    for path, other in ((request.target, request.bench), (request.bench, request.target)):
        absent += filter(None, [describe_later_run(path, other)])  # `TrainerMonitorV2` writes a second run into `run2`
    pairs = [pair for pair in pair_ranks(sides[0], sides[1], are_whole_jobs) if pair.columns]
    if not any(
        each.channel.key.quantity not in (Quantity.LOSS, Quantity.BATCH) for pair in pairs for each in pair.columns
    ):
        raise UserError(
            f"{request.target} and {request.bench} have no module or parameter in common that can be compared",
            remedy="monitor the same model on both sides, with the same tensor, pipeline and expert parallelism",
        )
    return OpenedSides(pairs, absent, unmatched, {"target": sides[0], "bench": sides[1]})


def _refuse_what_needs_dumps(request: Request) -> None:
    for path, other in ((request.target, request.bench), (request.bench, request.target)):
        if not is_monitored_run(path):
            problem = "is none" if path.exists() else "does not exist"
            raise UserError(
                f"{other} is a monitored run, and {path} {problem}", "name two monitored runs, or two dumps"
            )
    options = {
        "--replay": request.replays,
        "--control": request.controls,
        "--repeated": request.is_repetition,
        "--consistent_check": request.arranges or request.sizes,
        "a mapping": request.matching != Matching(),
    }
    for option, is_given in options.items():
        if is_given:
            raise UserError(f"{option} is for dumps, and these are monitored runs", remedy="leave it out")

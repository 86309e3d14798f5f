"""What a user asks to have compared."""

from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path

from msprobe.config.mappings import Matching
from msprobe.config.parallel_sizes import ParallelSizes
from msprobe.core.errors import UserError
from msprobe.core.pools.pool import DEFAULT_TIMEOUT, require_jobs


@dataclass(frozen=True, slots=True)
class Request:
    """What to compare, and with how many workers."""

    target: Path
    bench: Path
    ranks: Collection[int] = ()  # empty for all
    steps: Collection[int] = ()
    stack: Path | None = None  # stands in for the stack.json beside the target's dump
    jobs: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    matching: Matching = field(default_factory=Matching)
    replays: bool = False  # the suspects are computed again in float64
    has_bench: bool = True  # without one, all calls are replayed, and `bench` is not used
    scheduler: object = None  # the address, the file or the client of a Dask cluster
    resumes: bool = False
    sizes: tuple[ParallelSizes, ParallelSizes] | None = None  # for dumps that do not record their layout
    is_repetition: bool = False  # both dumps are of one side, so any difference is a finding
    arranges: bool = False  # compare logical runs even if the two look like twins
    controls: tuple[Path, ...] = ()  # further runs that are known to be right
    is_control: bool = False  # the target is such a run, and is compared to measure its noise

    def __post_init__(self) -> None:
        require_jobs(self.jobs)
        if not self.timeout > 0:
            raise UserError(f"timeout is {self.timeout!r}", remedy="make it a number of seconds above 0")
        if self.controls and not self.has_bench:
            raise UserError("a control is compared with the bench, and there is none", remedy="name the bench too")
        for name, numbers in (("ranks", self.ranks), ("steps", self.steps)):
            if not isinstance(numbers, Collection) or not all(isinstance(number, Integral) for number in numbers):
                raise UserError(f"{name} is {numbers!r}", remedy="make it a list of whole numbers, such as [0, 1]")

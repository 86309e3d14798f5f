"""The records that every profiler's output is read into. Times are in microseconds. This does not import NumPy."""

import operator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

Step = int | None  # None: outside all steps, or in a profile without any


class Activity(str, Enum):
    COMPUTE = "compute"
    COMMUNICATION = "communication"  # it includes waiting for peers, and overlaps the others
    COPY = "copy"
    WAIT = "wait"  # a stream waits for another: no work at all

    __str__ = str.__str__


class Platform(Enum):
    ASCEND = "Ascend"
    GPU = "GPU"
    HOST = "CPU"  # a trace without device events: each operator's own time, less that of those inside it


class Work(NamedTuple):
    """A kind of task. All tasks with the same `Work` are added up together."""

    name: str
    type: str
    activity: Activity
    launched_by: tuple[str, ...] = ()  # the host's nested operators, the outermost first

    def whole_type(self) -> "Work":
        return Work(self.type, self.type, self.activity)


class Tally(NamedTuple):
    """How many tasks there were, and how long they took in all."""

    tasks: float = 0
    time: float = 0.0

    def plus(self, other: "Tally", weight: float = 1) -> "Tally":
        return Tally(self.tasks + other.tasks * weight, self.time + other.time * weight)


class Occupancy(NamedTuple):
    """How a step's time on the clock was spent. Streams overlap, so these are not sums of the tasks' lengths."""

    elapsed: float  # from the first task's start to the last one's end
    busy: float
    computing: float  # or, on a GPU, copying; for the rest of `busy`, the device only communicates
    communicating: float
    pause: float  # from the last task's end to the start of the next step's first task, if that step is known


@dataclass(slots=True)
class Profile:
    """One device's part of one run."""

    path: Path
    platform: Platform
    rank: int | None = None
    device: str | None = None
    tallies: dict[tuple[bool, Work], Tally] = field(default_factory=dict)  # by whether they lie in a marked step
    by_step: dict[Step, dict[Work, Tally]] = field(default_factory=dict)  # each `Work` stands for its whole type
    occupancy: dict[Step, Occupancy] = field(default_factory=dict)  # empty where the source has no start times
    step_lengths: dict[int, float] = field(default_factory=dict)  # on the host, where a trace marks them
    # The kernels and collectives of the last two steps as they started, with the numbers taken out of their names.
    last_orders: list[list[Work]] = field(default_factory=list)
    last_start: int | None = None  # of any kernel or collective, in nanoseconds
    is_trace: bool = False
    is_known_whole: bool = False  # another file of its export says so
    has_short_last_step: bool = False
    last_step_share: float = 1  # how much of a whole step the last one is
    problems: list[str] = field(default_factory=list)  # why it is incomplete
    doubts: list[str] = field(default_factory=list)  # why it may be
    notes: list[str] = field(default_factory=list)
    label: str = ""  # tells it from the other profiles of its folder

    @property
    def all_tallies(self) -> list[tuple[Work, Tally]]:
        return [(work, tally) for (_, work), tally in self.tallies.items()]

    @property
    def steps(self) -> list[int]:
        return sorted(step for step in self.by_step if step is not None)

    def add_later_steps(self, later: "Profile") -> None:
        for (is_in_step, work), tally in later.tallies.items():
            self.count(work, tally, is_in_step)
        for step, tallies in later.by_step.items():
            for kind, tally in tallies.items():
                self.count_in_step(kind, tally, step)
        for step, own in later.occupancy.items():
            earlier = self.occupancy.get(step)
            self.occupancy[step] = Occupancy(*map(operator.add, own, earlier)) if earlier else own
        self.last_orders = [*self.last_orders, *later.last_orders][-2:]
        self.step_lengths |= later.step_lengths
        self.problems += later.problems
        self.notes += later.notes

    def count(self, work: Work, tally: Tally, is_in_step: bool) -> None:
        self.tallies[is_in_step, work] = self.tallies.get((is_in_step, work), Tally()).plus(tally)

    def count_in_step(self, kind: Work, tally: Tally, step: Step) -> None:
        tallies = self.by_step.setdefault(step, {})
        tallies[kind] = earlier.plus(tally) if (earlier := tallies.get(kind)) else tally

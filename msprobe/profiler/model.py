"""What every source is reduced to. Times are in microseconds. Importing this does not import NumPy."""

import operator
import statistics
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
    """What some tasks have in common."""

    name: str
    type: str
    activity: Activity
    launched_by: tuple[str, ...] = ()  # the host's nested operators, the outermost first

    def whole_type(self) -> "Work":
        return Work(self.type, self.type, self.activity)


class Tally(NamedTuple):
    tasks: float = 0
    time: float = 0.0

    def plus(self, other: "Tally", weight: float = 1) -> "Tally":
        return Tally(self.tasks + other.tasks * weight, self.time + other.time * weight)


class Occupancy(NamedTuple):
    """Streams overlap, so these are lengths on the clock, and not sums."""

    elapsed: float  # from the first task's start to the last one's end
    busy: float
    computing: float  # or copying; for the rest of `busy`, the device only communicates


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
    problems: list[str] = field(default_factory=list)  # why it is incomplete
    notes: list[str] = field(default_factory=list)
    label: str = ""  # what tells it from the others of its folder

    @property
    def steps(self) -> list[int]:
        return sorted(step for step in self.by_step if step is not None)

    @property
    def last_step_share(self) -> float:
        """Less than 1 where the loop ended, and the profiler went on into a step that has next to no work."""
        times = [sum(tally.time for tally in self.by_step[step].values()) for step in self.steps]
        usual = statistics.median(times[:-1]) if self.step_lengths and len(times) > 1 else 0
        return times[-1] / usual if usual and times[-1] < usual / 5 else 1

    def absorb(self, later: "Profile") -> None:
        """Takes in other steps of the same run."""
        for (is_in_step, work), tally in later.tallies.items():
            self.count(work, tally, is_in_step)
        for step, tallies in later.by_step.items():
            for kind, tally in tallies.items():
                self.count_in_step(kind, tally, step)
        for step, own in later.occupancy.items():
            self.occupancy[step] = Occupancy(*map(operator.add, own, self.occupancy.get(step, (0, 0, 0))))
        self.step_lengths |= later.step_lengths
        self.problems, self.notes = [*self.problems, *later.problems], [*self.notes, *later.notes]

    def count(self, work: Work, tally: Tally, is_in_step: bool) -> None:
        self.tallies[is_in_step, work] = self.tallies.get((is_in_step, work), Tally()).plus(tally)

    def count_in_step(self, kind: Work, tally: Tally, step: Step) -> None:
        tallies = self.by_step.setdefault(step, {})
        tallies[kind] = tallies.get(kind, Tally()).plus(tally)

"""What a set of cases is asked for, and what it gives back: pairs of runs that can be recorded, with their truth."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

TASKS = ("tensor", "statistics")


@dataclass(frozen=True)
class Selection:
    patterns: tuple[str, ...] = ()  # of case names, with shell wildcards; none means all
    task: str | None = None  # None leaves it to the set
    level: str = "mix"
    seed: int = 0
    is_exhaustive: bool = False
    has_control: bool = False  # for the pretrained sets

    @property
    def tasks(self) -> tuple[str, ...]:
        """For the sets that do not draw their task."""
        return (self.task,) if self.task else TASKS if self.is_exhaustive else TASKS[:1]

    def includes(self, name: str) -> bool:
        """A pattern also selects the cases below it: `conv1d` has `conv1d.forward.bf16.gain`."""
        return not self.patterns or any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in self.patterns)

    def choose(self, names: Iterable[str]) -> list[tuple[str, str]]:
        """Each selected name, with each task to record it under."""
        return [(name, task) for name in names if self.includes(name) for task in self.tasks]


@dataclass(frozen=True)
class Truth:
    """What a right verdict says about a pair."""

    story: str
    accept: tuple[str, ...] = ()  # regular expressions for the first finding's call; none for a clean pair
    step: int | None = None  # of the first finding; None accepts any
    rank: int | None = None
    is_subtle: bool = False  # such faults are counted apart

    def save(self, folder: Path) -> None:
        (folder / "truth.json").write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, folder: Path) -> "Truth":
        fields = json.loads((folder / "truth.json").read_text())
        return cls(**fields | {"accept": tuple(fields["accept"])})


class Pair(NamedTuple):
    name: str
    task: str
    record: Callable[[Path], Truth]  # writes target/, bench/ and perhaps control/ into the folder

"""What `msprobe record` and the processes of its command tell each other."""

import contextlib
import json
import os
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import NamedTuple

VARIABLE = "MSPROBE_RECORD"
MONITOR_TASK = "monitor"  # it is no task of a `config.json`


class Obstacle(Enum):
    """Why a process may have recorded nothing, and the remedy. A later one explains more than an earlier one."""

    NO_PYTHON = (
        "the command started no Python that reads PYTHONPATH",
        "leave out python's -E, -I and -S, let no script replace PYTHONPATH, and run msprobe inside any container",
    )
    NO_TORCH = ("the command never imported PyTorch", "record a MindSpore script with PrecisionDebugger")
    NO_MODEL = (
        "no nn.Module with parameters was called outside compiled code",
        "set TORCHDYNAMO_DISABLE=1 if the script compiles its whole step, or else record it with PrecisionDebugger",
    )
    NO_RANK = (
        "the model ran only in child processes that are in no process group",
        "record the process that you mean with PrecisionDebugger",
    )
    UNUSABLE_PYTHON = (
        "the script's Python cannot load this msprobe ({})",
        "install the same msprobe in the script's environment",
    )
    OTHER_RANK = ("no selected rank ran the model here; one that did is rank {}", "give other ranks with --rank")
    OTHER_STEP = ("the run did not reach a selected step; its last was step {}", "give earlier steps with --step")
    NO_UPDATE = ("no optimizer updated a model", "monitor a training that uses a torch.optim.Optimizer")
    FAILED = ("the recording failed", "see the message above")
    OWN_DEBUGGER = (
        "the script has a PrecisionDebugger of its own, which records with its own settings",
        "run the script without msprobe record, or take its debugger out",
    )


class Job(NamedTuple):
    config_file: str | None
    arguments: Mapping[str, object]  # they override the file
    notes: str  # a temporary folder, which a process on another machine does not find

    @classmethod
    def from_environment(cls) -> "Job":
        return cls(**json.loads(os.environ[VARIABLE]))

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self._asdict())}

    def note(self, obstacle: Obstacle, detail: object = "") -> None:
        with contextlib.suppress(OSError):
            Path(self.notes, obstacle.name).write_text(str(detail))

    def explain_empty_dump(self) -> tuple[str, str]:
        """Return the cause and the remedy, from the process that came closest to recording."""
        for obstacle in reversed(Obstacle):
            with contextlib.suppress(OSError):
                cause, remedy = obstacle.value
                return cause.format(Path(self.notes, obstacle.name).read_text()), remedy
        return Obstacle.NO_PYTHON.value

    def note_perturbed(self) -> None:
        with contextlib.suppress(OSError):
            Path(self.notes, "perturbed").touch()

    def has_perturbed(self) -> bool:
        return Path(self.notes, "perturbed").exists()

    def claim_rank(self, rank: int | None) -> bool:
        """Say whether this process is the first to ask for a rank. A rank's child processes inherit its number."""
        try:
            Path(self.notes, f"rank{rank}").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

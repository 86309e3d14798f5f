"""A recording from its first step to its last: which steps and ranks record, where to, and what goes wrong."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from msprobe.capture.log_setup import show_messages
from msprobe.capture.online.sender import Sender
from msprobe.capture.online.wire import LinkError
from msprobe.capture.sinks.overflow_check import OverflowWatch
from msprobe.capture.step import Describer, Step
from msprobe.config.config_json.schema import Config, OnlineReplay
from msprobe.config.config_json.validation import check_config, check_config_file
from msprobe.config.remarks import Severity
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path
from msprobe.core.text import printable
from msprobe.dump.write.journal import claim_folder

log = logging.getLogger("msprobe")

_NOT_SETTINGS = ("task", "level", "dump_path", "rank", "step", "dump_enable")  # they differ, or the header has them
_SECONDS_BETWEEN_LOOKS = 0.5  # at a config file that has "dump_enable"


class Source(NamedTuple):
    """Where settings come from. Arguments beat the file."""

    file: Path | None
    arguments: Mapping[str, object]

    def load(self) -> Config:
        name = str(self.file or "the debugger's arguments")
        if self.file:
            checked = check_config_file(self.file, self.arguments)
        else:
            checked = check_config({"dump_path": "./dump_path"}, name, self.arguments)
        config = checked.require(name, Severity.NOTE)
        if isinstance(config.section, OnlineReplay):
            raise UserError(
                f'{name}: the task "{config.task}" holds the settings of a replay, and records nothing',
                remedy='set "task" to "statistics" or "tensor"',
            )
        for remark in checked.remarks:
            log.warning("%s", printable(f"{name}: {remark.cause}; try: {remark.remedy}"))
        level = "mix" if config.task == "structure" and config.level != "L0" else config.level
        # Scripts change their working folder.
        return config.model_copy(update={"level": level, "dump_path": os.path.abspath(user_path(config.dump_path))})


class Rank(NamedTuple):
    number: int | None  # None for a single process, which counts as rank 0
    world_size: int | None  # None where the user gave the rank by hand


class Session:
    def __init__(self, source: Source, framework: str) -> None:
        show_messages()
        self.source, self.config = source, source.load()
        self.step_number = 0
        self.step: Step | None = None
        self._framework = framework
        self._watch = OverflowWatch(self.config.overflow_check.overflow_nums)
        self._is_watching = source.file is not None and self.config.dump_enable is not None
        self._is_paused = self.config.dump_enable is False
        self._file_state, self._last_look = self._state_of_file(), time.monotonic()
        self._run = 1
        self._has_failed = self._has_recorded = False
        self._selected_rank: Rank | None = None
        self._started_steps: list[int] = []  # the first and the latest
        self._said: set[str] = set()
        is_online = self.config.task == "tensor" and self.config.tensor.online_run_ut
        self._sender = Sender(self.config) if is_online else None

    def is_due(self, rank: Rank) -> bool:
        """Whether this rank is to work in this step."""
        self._follow_file()
        self._started_steps[1:] = [self.step_number]
        self._selected_rank = rank if self._selects(rank) else None
        if self._has_failed or self._is_paused or self._watch.is_spent or not self._selected_rank:
            return False
        is_due = self.step is not None or self.config.step.selects(self.step_number)
        self._has_recorded |= is_due
        return is_due

    def current_step(
        self, rank: Rank, describer: Callable[[Config], Describer], environment: Callable[[], Mapping[str, object]]
    ) -> Step | None:
        """The record of this step, begun if need be. None if this rank is not to record now."""
        if not self.is_due(rank):
            return None
        if self.step is None:
            config = self.config
            header = {
                "task": "statistics" if self._sender else config.task,  # the tensors are sent, and not saved
                "level": config.level,
                "framework": self._framework,
                "environment": environment(),
                "has_edges": self._framework == "pytorch" and config.level != "debug",
                "config": {key: value for key, value in config.effective().items() if key not in _NOT_SETTINGS},
            }
            own = f"proc{os.getpid()}" if rank.number is None else f"rank{rank.number}"
            try:
                folder = self.claim(Path(f"step{self.step_number}", own))
                self.step = Step(config, folder, header, describer(config), self._watch, self._sender)
                if self._sender:
                    self._sender.begin_step(self.step_number, rank.number or 0, rank.world_size, header["environment"])
            except (OSError, LinkError) as error:
                self.fail(error)
        return None if self._has_failed else self.step

    def seal(self, incomplete: str | None = None) -> None:
        if self.step and not self._has_failed:
            try:
                self.step.seal(incomplete)
            except Exception as error:
                self.fail(error)

    def end_step(self) -> None:
        if self.step is None:
            return
        if not self._has_failed:
            self._report(self.step)
        try:
            if self._sender and not self._has_failed:
                self._sender.end_step(self.step.incomplete)
        except LinkError as error:
            self.fail(error)
        self.step.release()
        self.step = None

    def finish(self, interruption: str | None) -> None:
        self.end_step()
        if self._sender:
            with contextlib.suppress(LinkError):  # the checker waits for this rank, even if no step was selected
                if self._selected_rank:
                    self._sender.connect(self._selected_rank.number or 0, self._selected_rank.world_size)
            self._sender.close("the recording failed" if self._has_failed else interruption)
        if self.config.task == "overflow_check" and self._has_recorded and not self._watch.births:
            log.info("no recorded call produced NaN or an infinity")
        if self._has_recorded or self._said or self._is_watching or self.config.task == "grad_probe":
            return
        if not self._started_steps:
            request = getattr(self.config.section, "request_id", None)
            log.warning("nothing was recorded, as start() was never called%s", f" with {request!r}" if request else "")
        elif self._selected_rank:
            first, last = self._started_steps[0], self._started_steps[-1]
            there_were = f"steps {first} to {last}" if first != last else f"step {first} alone; step() begins the next"
            log.warning(
                'nothing was recorded: "step" is %s, and start() was called in %s', self.config.step, there_were
            )

    def fail(self, error: Exception) -> None:
        """Ends the recording, and lets the training go on."""
        if self._has_failed:
            return
        self._has_failed = True
        is_disk = isinstance(error, OSError)
        cause = f"cannot write into {self.config.dump_path}: {error}" if is_disk else f"msprobe failed: {error!r}"
        cause = f"the online check is incomplete: {error}" if isinstance(error, LinkError) else cause
        log.error(
            "%s\n  The recording has stopped, and is marked as incomplete. The training goes on.",
            cause,
            exc_info=None if is_disk or isinstance(error, LinkError) else error,
        )
        if self.step:
            self.step.fail(f"the recording stopped: {cause}")

    def warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("%s", text)

    def abandon(self) -> None:
        """In a forked child, where the open files are the parent's."""
        if self.step:
            self.step.release()
        if self._sender:
            self._sender.abandon()
        self.step, self._sender, self._has_recorded = None, None, True
        self._has_failed |= self.config.tensor.online_run_ut and self.config.task == "tensor"

    def _selects(self, rank: Rank) -> bool:
        wanted = self.config.rank
        if rank.world_size is not None and wanted.ranges and not rank.number:
            ranks = (
                "a single process, which counts as rank 0"
                if rank.number is None
                else f"ranks 0 to {rank.world_size - 1}"
            )
            if wanted.ranges[-1].stop > rank.world_size:
                outcome = (
                    "nothing is recorded" if wanted.ranges[0].start >= rank.world_size else "some ranks are absent"
                )
                self.warn_once(f'{outcome}: "rank" is {wanted}, and this job has {ranks}')
        return wanted.selects(rank.number or 0)

    def claim(self, place: Path) -> Path:
        root = Path(self.config.dump_path)
        folder, run = claim_folder(root, place, self._run)
        if run != self._run:
            log.warning("%s holds an earlier recording, which is kept. This one goes into %s", root, folder.parents[1])
        self._run = run
        return folder

    def _report(self, step: Step) -> None:
        complaints = step.complaints()
        if complaints and self.config.risk_level != "ALL" and self.config.level != "L0":
            complaints[-1] += f'. Note that "risk_level" is "{self.config.risk_level}", which leaves out some APIs'
        if not (step.recorded or complaints or self.config.task == "overflow_check"):
            complaints = [
                "no call was recorded; does the model run between start() and stop(), and within any token_range?"
            ]
        for complaint in complaints:
            log.warning("step %d: %s", self.step_number, printable(complaint))
        if step.recorded:
            log.info("step %d: %s records are in %s", self.step_number, f"{step.recorded:,}", step.folder)

    def _follow_file(self) -> None:
        if not self._is_watching or time.monotonic() - self._last_look < _SECONDS_BETWEEN_LOOKS:
            return
        state, self._last_look = self._state_of_file(), time.monotonic()
        if state == self._file_state:
            return
        self._file_state = state
        try:
            self.config = self.source.load()
        except UserError as error:
            log.warning("the recording is paused until the config is corrected: %s", error)
            self._is_paused = True
        else:
            self._watch.limit = self.config.overflow_check.overflow_nums
            if self.config.dump_enable is not None:
                self._is_paused = not self.config.dump_enable

    def _state_of_file(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.source.file or "")
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

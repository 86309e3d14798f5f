"""A recording from its first step to its last: which steps and ranks record, where to, and what goes wrong."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from msprobe.capture.bench_dump import require_module_tensors
from msprobe.capture.log_setup import show_messages
from msprobe.capture.online.wire import LinkError
from msprobe.capture.sinks import sink_class
from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import Describer, Rank, Step
from msprobe.config.config_json.schema import Config, Load, OnlineReplay
from msprobe.config.config_json.validation import check_config, check_config_file
from msprobe.config.remarks import Severity
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path
from msprobe.core.text import printable
from msprobe.dump.write.journal import claim_folder

log = logging.getLogger("msprobe")

_NOT_SETTINGS = ("task", "level", "dump_path", "rank", "step", "dump_enable")  # they differ, or the header has them
_SECONDS_BETWEEN_CHECKS = 0.5  # of a config file that has "dump_enable"
_MAX_STEPS_ASIDE = 16  # each holds an open file, and verl goes through thousands of folders without a step()


class ConfigSource(NamedTuple):
    """Where settings come from. Arguments override the file."""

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
        level = sink_class(config).choose_level(config.level)
        if config.load:
            config, level = _with_checked_bench(config, config.load), "mix" if level == "L1" else level
        # Scripts change their working folder.
        return config.model_copy(update={"level": level, "dump_path": os.path.abspath(user_path(config.dump_path))})


def _with_checked_bench(config: Config, load: Load) -> Config:
    path = Path(os.path.abspath(user_path(load.path)))
    require_module_tensors(path)
    return config.model_copy(update={"load": load.model_copy(update={"path": str(path)})})


class Session:
    config: Config

    def __init__(self, source: ConfigSource, framework: str) -> None:
        show_messages()
        self.source = source
        self._sinks: dict[type[Sink], Sink] = {}  # several, if the task is changed in the file while the job runs
        self._assigned_path: str | None = None  # it overrides the config's `dump_path`
        self._load_config()
        if self.config.load and framework != "pytorch":
            raise UserError("only a PyTorch model can be given the inputs of a bench", remedy='remove the key "load"')
        if self.config.jitter:
            log.warning(
                "each result is jittered by the rounding of %s: this run is a control", self.config.jitter.dtype
            )
        self.step_number = 0
        self.step: Step | None = None
        self._aside: dict[str, Step] = {}  # this step's records in other folders, by `dump_path`, the oldest first
        self._framework = framework
        self._is_watching = source.file is not None and self.config.dump_enable is not None
        self._is_paused = self.config.dump_enable is False
        self._file_state, self._last_check = self._state_of_file(), time.monotonic()
        self._runs: dict[Path, int] = {}  # the N of `runN`, for each `dump_path` that held a recording
        self._has_failed = self._has_recorded = False
        self._selected_rank: Rank | None = None
        self._started_steps: list[int] = []  # the first and the latest
        self._warned: set[str] = set()

    def is_due(self, rank: Rank) -> bool:
        """Say whether this rank is to record in this step."""
        self._reload_if_changed()
        self._started_steps[1:] = [self.step_number]
        self._selected_rank = rank if self._selects(rank) else None
        if self._has_failed or self._is_paused or self._sink.is_done() or not self._selected_rank:
            return False
        is_due = self.step is not None or self.config.step.selects(self.step_number)
        self._has_recorded |= is_due
        return is_due

    def is_over(self) -> bool:
        """Say whether neither this step nor any later one will be recorded."""
        steps = self.config.step.ranges
        return self._has_failed or self._sink.is_done() or bool(steps and self.step_number >= steps[-1].stop)

    def move_to(self, dump_path: str) -> None:
        """Put later records below another folder. Call `set_step_aside` first."""
        self._assigned_path = dump_path
        self.config = self._sink.config = self.config.model_copy(update={"dump_path": dump_path})

    def current_step(
        self,
        rank: Rank,
        new_describer: Callable[[str, Sink], Describer],
        environment: Callable[[], Mapping[str, object]],
    ) -> Step | None:
        """Return the record of this step, begun if need be, or None if this rank is not to record now."""
        if self._has_failed and (step := self._aside.pop(self.config.dump_path, None)):
            step.fail("the recording had stopped when this folder was used again")
            step.release()
        if not self.is_due(rank):
            return None
        if self.step is None and self.config.dump_path in self._aside:
            self.step = self._aside.pop(self.config.dump_path)
            try:
                self.step.sink.begin_step(self.step_number, rank, environment())
            except LinkError as error:
                self.fail(error)
        elif self.step is None:
            config, sink = self.config, self._sink
            header = {
                "task": sink.task_in_header or config.task,
                "level": config.level,
                "framework": self._framework,
                "environment": environment(),
                "has_edges": self._framework == "pytorch" and config.level != "debug",
                "config": {key: value for key, value in config.effective().items() if key not in _NOT_SETTINGS},
            }
            describer = new_describer(str(getattr(config.section, "summary_mode", "statistics")), sink)
            own = f"proc{os.getpid()}" if rank.number is None else f"rank{rank.number}"
            try:
                self.step = Step(config, self.claim(Path(f"step{self.step_number}", own)), header, describer, sink)
                sink.begin_step(self.step_number, rank, header["environment"])
            except (OSError, LinkError) as error:
                self.fail(error)
        return None if self._has_failed else self.step

    def run_for_save(self, step: Step, work: Callable[[], object]) -> None:
        """Run `work` for `save()`. Outside start() and stop(), also finish the step's files, as no stop() follows."""
        if self.step is not step or step.has_failed:
            return
        try:
            work()
        except Exception as error:
            self.fail(error)
        if not step.is_on:
            self.seal()

    def seal(self, incomplete: str | None = None) -> None:
        """Put all that the step has recorded on the disk."""
        if self.step and not self._has_failed:
            try:
                self.step.seal(incomplete)
            except Exception as error:
                self.fail(error)

    def set_step_aside(self) -> None:
        """End the current record for now. `current_step` goes on with it if this step uses its folder again."""
        if self.step is None:
            return
        if not self._has_failed:
            self._report(self.step)
            try:
                self.step.sink.end_step(self.step.incomplete)
            except LinkError as error:
                self.fail(error)
        self._aside[self.step.config.dump_path], self.step = self.step, None
        if len(self._aside) > _MAX_STEPS_ASIDE:
            self._aside.pop(next(iter(self._aside))).release()

    def end_step(self) -> None:
        self.set_step_aside()
        self._release_steps_aside()

    def finish(self, interruption: str | None) -> None:
        self.end_step()
        for sink in self._sinks.values():
            sink.finish(self._selected_rank, "the recording failed" if self._has_failed else interruption)

    def warn_if_nothing_recorded(self) -> None:
        if self._has_recorded or self._warned or self._is_watching:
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
        """End the recording, and let the training go on."""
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
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)

    def abandon(self) -> None:
        """Let go of the open files and connections in a forked child, since they are the parent's."""
        if self.step:
            self.step.release()
        self._release_steps_aside()
        for sink in self._sinks.values():
            sink.abandon()
        self.step, self._has_recorded = None, True

    def _release_steps_aside(self) -> None:
        while self._aside:
            self._aside.popitem()[1].release()

    def _load_config(self) -> None:
        config = self.source.load()
        if self._assigned_path:
            config = config.model_copy(update={"dump_path": self._assigned_path})
        if (kind := sink_class(config)) not in self._sinks:
            self._sinks[kind] = kind(config)
        self._sink = self._sinks[kind]
        self.config = self._sink.config = config

    def _selects(self, rank: Rank) -> bool:
        wanted, size = self.config.rank, rank.world_size
        if size is not None and wanted.ranges and not rank.number and wanted.ranges[-1].stop > size:
            ranks = "a single process, which counts as rank 0" if rank.number is None else f"ranks 0 to {size - 1}"
            outcome = "nothing is recorded" if wanted.ranges[0].start >= size else "some ranks are absent"
            self.warn_once(f'{outcome}: "rank" is {wanted}, and this job has {ranks}')
        return wanted.selects(rank.number or 0)

    def claim(self, place: Path) -> Path:
        """Create a folder below `dump_path`, or below its `runN` where an earlier recording is in the way."""
        root = Path(self.config.dump_path)
        folder, run = claim_folder(root, place, self._runs.get(root, 1))
        if run != self._runs.get(root, 1):
            self._runs[root] = run
            log.warning("%s holds an earlier recording, which is kept. This one goes into %s", root, folder.parents[1])
        return folder

    def _report(self, step: Step) -> None:
        warnings = step.unused_settings()
        if warnings and self.config.risk_level != "ALL" and self.config.level != "L0":
            warnings[-1] += f'. Note that "risk_level" is "{self.config.risk_level}", which leaves out some APIs'
        if not (step.record_count or warnings or step.sink.keeps_few_calls):
            warnings = [
                "no call was recorded; does the model run between start() and stop(), and within any token_range?"
            ]
        for warning in warnings:
            log.warning("step %d: %s", self.step_number, printable(warning))
        if step.record_count:
            log.info("step %d: %s records are in %s", self.step_number, f"{step.record_count:,}", step.folder)

    def _reload_if_changed(self) -> None:
        if not self._is_watching or time.monotonic() - self._last_check < _SECONDS_BETWEEN_CHECKS:
            return
        state, self._last_check = self._state_of_file(), time.monotonic()
        if state == self._file_state:
            return
        self._file_state = state
        try:
            self._load_config()
        except UserError as error:
            log.warning("the recording is paused until the config is corrected: %s", error)
            self._is_paused = True
        else:
            if self.config.dump_enable is not None:
                self._is_paused = not self.config.dump_enable

    def _state_of_file(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.source.file or "")
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

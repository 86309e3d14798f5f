"""The recording of one process of a command that `msprobe record` has started."""

import atexit
import logging
import multiprocessing.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from msprobe.capture.log_setup import show_messages
from msprobe.launcher.messages import MONITOR_TASK, Job, Obstacle
from msprobe.launcher.monitoring import ProcessMonitoring
from msprobe.pytorch.debugger import PrecisionDebugger
from msprobe.pytorch.record.loop_hooks import LoopHooks
from msprobe.pytorch.record.process_rank import has_process_group, is_helper, rank_of_process
from msprobe.pytorch.record.step_counter import StepCounter

if TYPE_CHECKING:
    from msprobe.pytorch.record.control import TorchControl

log = logging.getLogger("msprobe")


def record_this_process() -> None:
    job = Job.from_environment()
    job.note(Obstacle.NO_MODEL)
    recording = ProcessMonitoring(job) if job.arguments.get("task") == MONITOR_TASK else _ProcessRecording(job)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=recording.restart_in_child)
        os.register_at_fork(after_in_child=recording.hooks.restart_in_child)


class _ProcessRecording:
    """Opens a recording when the process first calls a model. No error in it reaches the script."""

    def __init__(self, job: Job) -> None:
        self._job, self.hooks = job, LoopHooks(StepCounter(self, counts_batches=False))
        self._control: TorchControl | None = None
        self._is_over = self._is_forked = self._is_selected = False
        self._last_step = 0

    def resume_step(self, model: nn.Module | None) -> None:
        if self._is_over:
            return
        if PrecisionDebugger._exists():
            self._close()
            self._job.note(Obstacle.OWN_DEBUGGER)
            log.warning("the script has a PrecisionDebugger of its own, so msprobe record leaves the recording to it")
            return
        if self._control is None:
            self._guarded(self._open)
        if control := self._control:
            self._last_step = control.session.step_number
            self._guarded(lambda: control.resume_step(model))

    def pause_step(self, incomplete: str | None = None) -> None:
        if control := self._control:
            self._guarded(lambda: control.pause_step(incomplete))

    def next_step(self) -> None:
        if self._control:
            self._guarded(self._control.next_step)

    def begin_training(self) -> None:
        if self._control:
            self._guarded(self._control.begin_training)

    def restart_in_child(self) -> None:
        if self._control:
            self._control.leave_to_parent()
        self._control, self._is_forked = None, True
        self._is_over = has_process_group()  # a rank's child seems to be in the group too

    def _open(self) -> None:
        # These are imported late, because most processes that import PyTorch never call a model.
        from msprobe.capture.session import ConfigSource, Session
        from msprobe.launcher.models import FindingControl
        from msprobe.pytorch.free_benchmark.perturbed_calls import PerturbingControl

        show_messages()
        self._is_over = True
        if is_helper(self._is_forked):
            self._job.note(Obstacle.NO_RANK)
            return
        rank = rank_of_process()
        if not self._job.claim_rank(rank):
            log.warning("process %d is not recorded, as another of its rank has run a model before it", os.getpid())
            return
        file = Path(self._job.config_file) if self._job.config_file else None
        session = Session(ConfigSource(file, self._job.arguments), "pytorch")
        self._is_selected = session.config.rank.selects(rank or 0)
        if not self._is_selected:
            self._job.note(Obstacle.OTHER_RANK, rank or 0)
        is_perturbing = session.config.task == "free_benchmark"
        self._control = PerturbingControl(session, None) if is_perturbing else FindingControl(session)
        self._control.leave_steps_to_counter(None if has_process_group() else rank)
        self._is_over = False
        atexit.register(self._close)
        if (
            self._is_forked or multiprocessing.parent_process()
        ):  # a forked child of `multiprocessing` ends without `atexit`
            multiprocessing.util.Finalize(None, self._close, exitpriority=0)

    def _close(self) -> None:
        control, self._control, self._is_over = self._control, None, True
        if control:
            if self._is_selected:
                self._job.note(Obstacle.OTHER_STEP, self._last_step)
                config = control.session.config
                if config.task == "free_benchmark" and any(map(config.step.selects, range(self._last_step + 1))):
                    self._job.note_perturbed()
            control.close()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._job.note(Obstacle.FAILED)
            if self._control:
                self._control.session.fail(error)
            else:
                log.error("process %d is not recorded: %s", os.getpid(), error)
            self._close()

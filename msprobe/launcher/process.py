"""The recording of one process of a command that `msprobe record` has started."""

import atexit
import logging
import multiprocessing
import multiprocessing.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from msprobe.capture.log_setup import show_messages
from msprobe.launcher.messages import Job, Obstacle
from msprobe.pytorch.debugger import PrecisionDebugger
from msprobe.pytorch.record.loop_hooks import LoopHooks
from msprobe.pytorch.record.step_counter import StepCounter

if TYPE_CHECKING:
    from msprobe.pytorch.record.control import TorchControl

log = logging.getLogger("msprobe")


def record_this_process() -> None:
    job = Job.from_environment()
    job.note(Obstacle.NO_MODEL)
    recording = _ProcessRecording(job)
    hooks = LoopHooks(StepCounter(recording, counts_batches=False))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=recording.restart_in_child)
        os.register_at_fork(after_in_child=hooks.restart_in_child)


class _ProcessRecording:
    """Opens a recording when the process first calls a model. No error in it reaches the script."""

    def __init__(self, job: Job) -> None:
        self._job = job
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
        self._is_over = _has_group()  # a rank's child seems to be in the group too

    def _open(self) -> None:
        # These are imported late, because most processes that import PyTorch never call a model.
        from msprobe.capture.session import ConfigSource, Session
        from msprobe.launcher.models import FindingControl
        from msprobe.pytorch.free_benchmark.perturbed_calls import PerturbingControl

        show_messages()
        self._is_over = True
        is_child = self._is_forked or multiprocessing.parent_process() is not None
        if torch.utils.data.get_worker_info() or (is_child and not _has_group()):
            self._job.note(Obstacle.NO_RANK)
            return
        rank = dist.get_rank() if _has_group() else _rank_from_environment()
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
        self._control.leave_steps_to_counter(None if _has_group() else rank)
        self._is_over = False
        atexit.register(self._close)
        if is_child:  # a forked child of `multiprocessing` ends without `atexit`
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


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _rank_from_environment() -> int | None:
    """Return the rank that `torchrun` has given to a process which is in no process group, or not yet."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None

"""Leaving out the dry run with which `torch.distributed.pipelining` learns its shapes.

It runs each stage on unwritten memory, before the first step of a schedule.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from msprobe.capture.replacements import Replacements
from msprobe.pytorch.record.observer import Observer

_SCHEDULES = "torch.distributed.pipelining.schedules"
_METHODS = {"PipelineScheduleSingle": "_initialize_stage", "PipelineScheduleMulti": "_initialize_stages"}


def pause_during_dry_runs(observer: Observer, replaced: Replacements) -> None:
    for class_name, method in _METHODS.items():
        schedule = getattr(sys.modules.get(_SCHEDULES), class_name, None)
        if hasattr(schedule, method):
            replaced.wrap(schedule, method, functools.partial(_paused, observer))


def is_in_dry_run() -> bool:
    frame: FrameType | None = sys._getframe(1) if _SCHEDULES in sys.modules else None
    while frame and not (frame.f_code.co_name in _METHODS.values() and frame.f_globals.get("__name__") == _SCHEDULES):
        frame = frame.f_back
    return frame is not None


def _paused(observer: Observer, initialize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(initialize)
    def initialize_unrecorded(*args: Any, **kwargs: Any) -> Any:
        observer.is_paused = True
        try:
            return initialize(*args, **kwargs)
        finally:
            observer.is_paused = False
            observer.summaries.forget_all()

    return initialize_unrecorded

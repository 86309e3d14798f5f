"""Starting a command with recording switched on, and waiting for its end."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msprobe.capture.session import ConfigSource
from msprobe.capture.sinks import sink_class
from msprobe.core.credentials import mask_command
from msprobe.core.errors import UserError
from msprobe.launcher.messages import MONITOR_TASK, Job

DEFAULT_LEVEL = "mix"
DEFAULT_STEPS = "0-1"  # the weights of the second step show the update of the first
_STARTUP_FOLDER = Path(__file__).with_name("startup")
_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")


class Outcome(NamedTuple):
    status: int  # the command's, as a shell reports it
    problem: UserError | None  # why nothing was recorded


def record_command(command: Sequence[str], source: ConfigSource) -> Outcome:
    arguments = _settled_arguments(source)
    dump = Path(str(arguments["dump_path"]))
    _prepare_folder(dump)
    if _holds_recording(dump):
        raise UserError(f"{dump} holds an earlier recording", "remove it, or name another folder with -o")
    job = Job(str(source.file) if source.file else None, arguments, notes="")
    # `free_benchmark` writes only the calls that fail, and reports each step itself.
    return _run_job(command, job, lambda job: _holds_recording(dump) or job.has_perturbed())


def monitor_command(command: Sequence[str], folder: Path) -> Outcome:
    """Watch the command's whole training. The folder may hold a run that it resumes."""
    _prepare_folder(folder)
    earlier = _parts_in(folder)
    job = Job(None, {"task": MONITOR_TASK, "dump_path": str(folder)}, notes="")
    return _run_job(command, job, lambda _: bool(_parts_in(folder) - earlier))


def _run_job(command: Sequence[str], job: Job, has_recorded: Callable[[Job], bool]) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="msprobe-record-", ignore_cleanup_errors=True) as notes:
        job = job._replace(notes=notes)
        search_path = os.pathsep.join(filter(None, (str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH"))))
        status = _run(command, {**os.environ, **job.as_environment(), "PYTHONPATH": search_path})
        if has_recorded(job):
            return Outcome(status, None)
        cause, remedy = job.explain_empty_dump()
    if status:
        cause, remedy = f"the command ended with status {status}, and {cause}", f"see its messages above, or {remedy}"
    return Outcome(status, UserError(f"nothing was recorded in {job.arguments['dump_path']}: {cause}", remedy))


def _settled_arguments(source: ConfigSource) -> dict[str, object]:
    """Check the settings before the command starts, and add the defaults that differ from those of `config.json`."""
    if source.file is None and source.arguments.get("task") != "free_benchmark":  # which has only API calls
        source = source._replace(arguments={"level": DEFAULT_LEVEL, **source.arguments})
    config = source.load()
    if config.task == "grad_probe" or config.level == "debug":
        setting, method = ('the level "debug"', "save") if config.level == "debug" else ("grad_probe", "monitor")
        raise UserError(
            f"{setting} needs calls in the script", f"add a PrecisionDebugger to the script, and call its {method}()"
        )
    defaults: dict[str, object] = {}
    # A search for the first NaN must see every step, and "dump_enable" chooses the steps while the job runs.
    if not (config.step.ranges or sink_class(config).keeps_few_calls or config.dump_enable is not None):
        defaults["step"] = [DEFAULT_STEPS]
    settled = {**defaults, **source.arguments, "dump_path": config.dump_path, "enable_dataloader": False}
    if config.load:
        settled["load"] = config.effective()["load"] | {"dump_after_load": True}
    return settled


def _prepare_folder(dump: Path) -> None:
    try:
        dump.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=dump).close()
    except OSError as error:
        raise UserError(f"cannot write into {dump}: {error.strerror}", "name another folder with -o") from None


def _holds_recording(dump: Path) -> bool:
    return any(dump.glob("step[0-9]*"))


def _parts_in(folder: Path) -> set[tuple[int, int]]:
    """Return the files of monitored runs, by what stays the same when a new run moves them aside."""
    return {(status.st_ino, status.st_mtime_ns) for status in map(Path.stat, folder.glob("**/rank*/part*.steps"))}


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        cause = f"cannot run {mask_command(command)[0]}: {error.strerror}"
        raise UserError(cause, "give a whole command after --, such as: python train.py") from None

    def pass_on(number: int, _frame: object) -> None:
        # A terminal has sent Ctrl-C to the command too, and a second one would interrupt its cleaning up.
        if not (signal.Signals(number).name in _FROM_KEYBOARD and _is_in_foreground()):
            child.send_signal(number)

    earlier = {number: signal.signal(number, pass_on) for number in signal.Signals if number.name in _PASSED_ON}
    try:
        status = child.wait()
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False

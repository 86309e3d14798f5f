"""Records one untrained case, and finds its culprit. `verdicts/score.py untrained` is the command."""

import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch._dynamo  # noqa: F401 - optimizers and dispatch modes import it, which would take seconds in every fork
from cases import CASES, Case
from training import Recording, train
from truth import acceptable_calls, fault_and_noise, first_divergence


class RecordingError(Exception):
    """A case did not run, or did not behave as it was written to."""


def record_side(case: Case, side: str, recording: Recording, folder: Path) -> None:
    """The recorder is a singleton, so every rank of every side gets its own fork."""
    shutil.rmtree(folder / side, ignore_errors=True)
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            fork.Process(target=_train_quietly, args=(case, side, rank, recording, folder / side, Path(scratch)))
            for rank in range(case.world_size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        raise RecordingError(f"the {side} run failed")


def _train_quietly(*arguments) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    train(*arguments)


def locate_fault(case: Case, recording: Recording, folder: Path) -> dict:
    """Always from tensors: statistics can stay the same while the values differ."""
    for side in ("target", "control", "bench"):
        record_side(case, side, recording._replace(task="tensor"), folder)
    origin = first_divergence(folder, case.steps, case.world_size)
    if origin is None:
        raise RecordingError("the fault changed nothing that was recorded")
    if origin.rank != case.world_size - 1:
        raise RecordingError(f"the fault first showed on rank {origin.rank}, where it was not planted")
    accept = acceptable_calls(folder, origin)
    if case.is_fault_in_optimizer and not case.records_optimizer:
        accept.append("Optimizer.step")  # the name under which msprobe blames an update that was not recorded
    place = {"accept": accept, "rank": origin.rank, "step": origin.step}
    truth = place | fault_and_noise(folder, origin)
    shutil.rmtree(folder / "control")
    return truth


def record_case(name: str, recording: Recording, folder: Path) -> dict:
    case = CASES[name]
    folder.mkdir(parents=True, exist_ok=True)
    truth = {"case": name, **recording._asdict(), "ranks": case.world_size, "kinds": case.kinds, "accept": []}
    if case.fault:
        truth |= locate_fault(case, recording, folder)
    if not case.fault or recording.task != "tensor":
        for side in ("target", "bench"):
            record_side(case, side, recording, folder)
    return truth

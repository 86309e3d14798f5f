"""Record the held-out cases as ROOT/CASE/{target,bench,truth.json}. Needs a Python that has the original."""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch._dynamo  # optimizers and dispatch modes import it, which would take seconds in every fork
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
    place = {"accept": acceptable_calls(folder, origin), "rank": origin.rank, "step": origin.step}
    truth = place | fault_and_noise(folder, origin)
    shutil.rmtree(folder / "control")
    return truth


def record_case(name: str, recording: Recording, folder: Path) -> dict:
    case = CASES[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "truth.json").unlink(missing_ok=True)
    truth = {"case": name, **recording._asdict(), "ranks": case.world_size, "kinds": case.kinds, "accept": []}
    if case.fault:
        truth |= locate_fault(case, recording, folder)
    if not case.fault or recording.task != "tensor":
        for side in ("target", "bench"):
            record_side(case, side, recording, folder)
    (folder / "truth.json").write_text(json.dumps(truth, indent=1))
    return truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="ROOT")
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--task", choices=["tensor", "statistics"], default="tensor")
    parser.add_argument("--level", choices=["mix", "L0", "L1"], default="mix")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"no case is named {', '.join(unknown)}; choose from {', '.join(CASES)}")

    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # its fused LSTM would bypass the simulated device's kernels
    recording = Recording(options.seed, options.task, options.level)
    failed = []
    for name in options.cases or CASES:
        try:
            accept = record_case(name, recording, options.root.resolve() / name)["accept"]
            print(f"{name:30} {accept[0] if accept else 'clean'}", flush=True)
        except RecordingError as error:
            print(f"{name:30} NOT RECORDED: {error}", flush=True)
            failed.append(name)
    if failed:
        sys.exit(f"not recorded: {' '.join(failed)}")


if __name__ == "__main__":
    main()

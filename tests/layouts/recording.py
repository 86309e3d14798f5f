"""Runs jobs, each once without the recorder and once for each task.

    python -m layouts.recording FOLDER LEVEL TASK[,TASK] CASE ...

A job's folder gets `results/`, with what each rank computed unrecorded, and a dump `TASK-LEVEL/` for each task.
"""

import contextlib
import gc
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from layouts.cases import CASES
from layouts.convolution import BatchNormTraining, ImageTraining
from layouts.faults import FAULTS
from layouts.inference import Decoding, Generation, OnePass
from layouts.job import Job
from layouts.megatron_style import MegatronTraining
from layouts.processes import run_on_ranks
from layouts.server import Serving
from layouts.training import Pipelining, Training
from layouts.truth import save_results
from msprobe.pytorch import PrecisionDebugger

PROGRAMS = {
    "training": Training,
    "pipelining": Pipelining,
    "megatron": MegatronTraining,
    "images": ImageTraining,
    "images_batch_norm": BatchNormTraining,
    "one_pass": OnePass,
    "decoding": Decoding,
    "generation": Generation,
    "serving": Serving,
}


def run_steps(job, debugger=None):
    """Return this rank's results, unless there is a debugger."""
    program, results = PROGRAMS[job.program](job), []
    if job.fault:
        FAULTS[job.fault](program)
    models = program.models if len(program.models) > 1 else program.models[0]
    for step in range(job.steps):
        data = program.load_data(step)
        with debugger.start(models) if debugger else contextlib.nullcontext():
            outputs = program.run(data)
            if not debugger:
                results += [(f"step {step}: {name}", *rest) for name, *rest in program.results(outputs)]
            if job.records_update:
                program.update()
        if not job.records_update:
            program.update()
        if debugger:
            debugger.step()
    return results


def run_rank(rank, job, parts, folder):
    for part in parts:
        if part == "results":
            save_results(run_steps(job), folder / part, rank)
        else:
            task, level = part.split("-")
            run_steps(job, PrecisionDebugger(task=task, level=level, dump_path=folder / part))
            PrecisionDebugger.close()
        gc.collect()  # so that the next recording does not find this run's optimizer


def record_missing(name, ranks, parts, root, run, job, **options):
    """Have `run(rank, job, parts, folder)` make those `parts` that `root/name` lacks. A part is whole or absent."""
    if missing := [part for part in parts if not (root / name / part).exists()]:
        (root / name).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            run_on_ranks(ranks, run, job, missing, Path(scratch), **options)
            for part in missing:
                shutil.move(Path(scratch, part), root / name / part)


def load_lazy_imports():
    """Import once what every rank would otherwise import for itself, on its first use of the recorder and optimizer."""
    job = Job(layers=1)
    program = Training(job)
    with tempfile.TemporaryDirectory() as scratch:
        with PrecisionDebugger(task="tensor", level="mix", dump_path=scratch).start(program.models[0]):
            program.forward(program.models[0], program.load_data(0)[0])
        PrecisionDebugger.close()
    del program
    gc.collect()
    gc.freeze()


def main(root, level, tasks, *names):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # of writes into the logits, which no job makes
    load_lazy_imports()
    parts = ["results", *(f"{task}-{level}" for task in tasks.split(","))]
    for job in dict.fromkeys(job for name in names for job in (CASES[name].target, CASES[name].bench)):
        record_missing(job.name, job.ranks, parts, Path(root), run_rank, job)


if __name__ == "__main__":
    main(*sys.argv[1:])

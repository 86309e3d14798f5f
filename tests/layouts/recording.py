"""Runs a job once without the recorder, and once for each task.

The job's folder gets `results/`, with what each rank computed unrecorded, and a dump `TASK-LEVEL/` for each task.
"""

import contextlib
import gc
import shutil
import tempfile
from pathlib import Path

import torch

from layouts.job import Job
from layouts.processes import run_on_ranks
from layouts.training import Training
from layouts.truth import save_results
from msprobe.pytorch import PrecisionDebugger


def run_steps(program, debugger=None):
    """Return this rank's results, unless there is a debugger."""
    job, results = program.job, []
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


def run_rank(rank, job, make_program, parts, folder):
    for part in parts:
        if part == "results":
            save_results(run_steps(make_program(job)), folder / part, rank)
        else:
            task, level = part.split("-")
            run_steps(make_program(job), PrecisionDebugger(task=task, level=level, dump_path=folder / part))
            PrecisionDebugger.close()
        gc.collect()  # so that the next recording does not find this run's optimizer


def record_jobs(jobs, make_program, root, tasks, level):
    """Make what the jobs' folders in `root` lack. Each part appears whole or not at all."""
    torch.set_num_threads(1)
    load_lazy_imports()
    parts = ["results", *(f"{task}-{level}" for task in tasks)]
    for job in jobs:
        folder = root / job.name
        if missing := [part for part in parts if not (folder / part).exists()]:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                run_on_ranks(job.ranks, run_rank, job, make_program, missing, Path(scratch))
                for part in missing:
                    shutil.move(Path(scratch, part), folder / part)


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

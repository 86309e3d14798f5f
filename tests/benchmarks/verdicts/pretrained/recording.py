"""Runs the sides of a pretrained case, each in a process of its own, with or without the recorder."""

import json
import multiprocessing
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from benchmarks.verdicts.pairs import Pair, Selection, Truth
from benchmarks.verdicts.pretrained.case import Case, Kernel, Side
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe.pytorch import PrecisionDebugger, seed_all


class Run(NamedTuple):
    """One side of one case, by names, since a new process cannot be given the case itself."""

    module: str  # the one that holds `CASES`
    name: str
    side: str
    seed: int = 0
    task: str | None = None  # None runs without the recorder
    level: str = "mix"

    @property
    def case(self) -> Case:
        return import_module(self.module).CASES[self.name]


class _WrongKernel(TorchDispatchMode):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel = kernel

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_wrong = func.overloadpacket.__name__ == self._kernel.operator
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():  # the recorder must not see a kernel's code
            return (partial(self._kernel.run, func) if is_wrong else func)(*args, **kwargs or {})


def list_pairs_of(module: str, selection: Selection) -> list[Pair]:
    record = partial(_record_pair, selection.has_control)
    return [
        Pair(name, task, partial(record, Run(module, name, "target", selection.seed, task, selection.level)))
        for name, task in selection.choose(import_module(module).CASES)
    ]


def _record_pair(has_control: bool, target: Run, folder: Path) -> Truth:
    run_in_process(target, folder / "target")
    run_in_process(target._replace(side="bench"), folder / "bench")
    if has_control:
        run_in_process(target._replace(side="control"), folder / "control")
    case = target.case
    if not case.bug:
        return Truth(case.rounding)
    accept = _find_culprits(target, folder) if case.bug.culprits else (r"^Optimizer\.step",)
    return Truth(f"{case.bug.story}; {case.rounding}", accept)


def _find_culprits(target: Run, folder: Path) -> tuple[str, ...]:
    dump = folder / "target"
    if target.level == "L1":  # which has no modules to find calls by, but names its calls as `mix` does
        dump = folder / "modules"
        run_in_process(target._replace(task="statistics", level="mix"), dump)
    parents = json.loads(next(dump.glob("step0/*/construct.json")).read_text())
    shutil.rmtree(folder / "modules", ignore_errors=True)
    names = [name for culprit in target.case.bug.culprits for name in culprit.find_names(parents)]
    if not names:
        raise LookupError(f"the dump of {target.name} has none of its culprits")
    return tuple(f"^{re.escape(name)}$" for name in names)


def run_in_process(run: Run, path: Path) -> None:
    """Write a dump to `path`, or without a task the workload's result.

    A fork saves the imports, but PyTorch reads its environment variables only once.
    """
    environment = run.case.side(run.side).environment
    getattr(transformers, run.case.architecture.class_name)  # imported here, for all forks
    process = multiprocessing.get_context("spawn" if environment else "fork").Process(target=_run, args=(run, path))
    with mock.patch.dict(os.environ, environment):
        process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"the {run.side} of {run.name} failed")


def _run(run: Run, path: Path) -> None:
    case, side = run.case, run.case.side(run.side)
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = side.uses_onednn
    seed_all(run.seed, rm_dropout=True)
    model = _load_model(case, side)
    batch = case.architecture.make_batch(model, run.seed)
    batch |= side.change_batch(batch) if side.change_batch else {}
    batch = {name: x.to(side.dtype) if x.is_floating_point() else x for name, x in batch.items()}
    debugger = run.task and PrecisionDebugger(task=run.task, level=run.level, dump_path=str(path))

    @contextmanager
    def step() -> Iterator[None]:
        kernels = _WrongKernel(side.kernel) if side.kernel else nullcontext()
        with kernels, debugger.start(model) if debugger else nullcontext():
            yield
        if debugger:
            debugger.step()

    result = case.workload(model, batch, side, step)
    if debugger:
        debugger.close()
    else:
        torch.save(result.detach(), path)


def _load_model(case: Case, side: Side) -> torch.nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    architecture = case.architecture
    model = getattr(transformers, architecture.class_name).from_pretrained(
        architecture.source, dtype=side.dtype, attn_implementation=side.attention, **architecture.config | side.config
    )
    with torch.no_grad():
        for change in filter(None, (architecture.shorten, side.change)):
            change(model)
    return model

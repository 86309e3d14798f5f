"""Recording small PyTorch programs, some of them on kernels that are wrong on purpose, and comparing the records."""

import itertools
import json
from typing import NamedTuple

import pytest

from msprobe.comparison.request import Request
from msprobe.config.policy import load_policy
from msprobe.gate.review import PolicyReview
from msprobe.pipeline.stages import Run

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from msprobe.pytorch import PrecisionDebugger  # noqa: E402


class Kernel(TorchDispatchMode):
    """Alters the results of some aten operators underneath the recorder, as a device's kernel would."""

    def __init__(self, alter, *operators):
        super().__init__()
        self.alter, self.operators = alter, operators

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.__name__.split(".")[0] in self.operators:
            first = result[0] if isinstance(result, tuple) else result
            first.copy_(self.alter(first))
        return result


class Compared(NamedTuple):
    summary: object
    rows: dict  # of the last step, by name

    @property
    def blamed(self):
        return [finding.call for finding in self.summary.findings]


class Runs:
    def __init__(self, folder, pool):
        self.folder, self.pool, self.numbers = folder, pool, itertools.count()

    def record(self, work, model=None, *, task="tensor", level=None, steps=1, after_step=lambda: None, **filters):
        """Record `work()` in each step, but not `after_step()`. Return the dump's root."""
        root = self.folder / f"dump{next(self.numbers)}"
        config = root.with_suffix(".json")
        level = level or ("L1" if model is None else "mix")
        config.write_text(json.dumps({"task": task, "level": level, "dump_path": str(root), task: filters}))
        PrecisionDebugger.close()
        debugger = PrecisionDebugger(config)
        try:
            for _ in range(steps):
                with debugger.start(model):
                    work()
                after_step()
                debugger.step()
        finally:
            PrecisionDebugger.close()
        return root

    def compare(self, target, bench, accept=None):
        """`accept` is an entry for a policy's list of that name."""
        request = Request(target, bench)
        run = Run(request, self._review(accept)) if accept else Run(request)
        *_, last = run.tables(self.pool, lambda label, done, total: None)
        return Compared(run.summary, {row.target.name: row for row in last.rows()})

    def _review(self, accept):
        path = self.folder / "policy.yaml"
        path.write_text(json.dumps({"version": 1, "accept": [{"reason": "known", **accept}]}))
        return PolicyReview(load_policy(path))


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

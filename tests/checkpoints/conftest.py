import pytest

from msprobe.comparison.request import Request
from msprobe.config.mappings import load_matching
from msprobe.core.pools.pool import WorkerPool
from msprobe.pipeline.stages import Run


@pytest.fixture(scope="package")
def judge():
    """Return a function that gives the summary of two checkpoints. All share one worker, which saves its start."""
    with WorkerPool(1) as pool:

        def compare(target, bench, **mappings):
            run = Run(Request(target, bench, matching=load_matching(**mappings)))
            list(run.tables(pool, lambda *progress: None))
            return run.summary

        yield compare

import pytest

from msprobe.core.pools.pool import WorkerPool


@pytest.fixture(scope="session")
def pool():
    """One worker for all comparisons: starting it takes longer than any of them."""
    with WorkerPool(1) as pool:
        yield pool


@pytest.fixture
def runs(tmp_path, pool):
    from recorded_runs import Runs

    return Runs(tmp_path, pool)

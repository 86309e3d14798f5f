import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from msprobe.core.errors import ToolError
from msprobe.core.pools.pool import Failure, Task, WorkerPool, usable_cpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

ACT = "pool_tasks:act"
LARGE = 1 << 30  # a batch of its own

# No `__main__` guard, as in users' scripts.
STUCK_PARENT = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from msprobe.core.pools.pool import Task, WorkerPool
with WorkerPool(2) as pool:
    list(pool.run({ACT!r}, [Task(("stick", sys.argv[1]), {LARGE})] * 2))
"""


def results(pool, *actions, size=1):
    found = list(pool.run(ACT, [Task(action, size) for action in actions]))
    assert sorted(index for index, _ in found) == list(range(len(actions)))
    return [result for _, result in sorted(found)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_largest_tasks_start_first():
    sizes = [5, LARGE, 0, 70, 2 * LARGE]
    with WorkerPool(1) as pool:
        found = list(pool.run(ACT, [Task(("echo", size), size) for size in sizes]))

    assert found == [(4, 2 * LARGE), (1, LARGE), (3, 70), (0, 5), (2, 0)]


def test_every_task_gets_its_own_result_once():
    with WorkerPool(3) as pool:
        assert results(pool) == []
        assert results(pool, *(("echo", number) for number in range(500))) == list(range(500))


def test_workers_are_reused_and_end_with_the_block():
    with WorkerPool(2) as pool:
        first, second = (set(results(pool, *[("pid",)] * 6, size=LARGE)) for _ in range(2))
        assert all(map(is_running, first))

    assert len(first) == 2
    assert first == second
    assert not any(map(is_running, first))


def test_a_task_that_raises_affects_only_its_own_result():
    with WorkerPool(1) as pool:
        found = results(pool, ("raise", "bad"), ("refuse", "it is empty"), ("unpicklable",), ("echo", 1))

    assert found[:2] == [Failure("ValueError: bad"), Failure("it is empty")]
    assert "cannot pickle" in found[2].reason
    assert not found[2].worker_lost
    assert found[3] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "reason"),
    [(("die",), "was killed by signal 9"), (("exit", 7), "exited with status 7"), (("unloadable",), "its worker")],
)
def test_a_lost_worker_fails_its_task_and_the_rest_of_its_batch_still_runs(action, reason):
    with WorkerPool(1, timeout=20) as pool:
        before, failure, after = results(pool, ("echo", 1), action, ("echo", 2))

    assert (before, after) == (1, 2)
    assert failure.worker_lost
    assert reason in failure.reason
    assert "timed out" not in failure.reason


def test_a_task_whose_worker_is_killed_gets_a_second_try(tmp_path):
    with WorkerPool(1, timeout=20) as pool:
        assert results(pool, ("echo", 1), ("die once", str(tmp_path / "died")), ("echo", 2)) == [1, "alive", 2]


@pytest.mark.slow
def test_a_stuck_worker_times_out_and_is_ended(tmp_path):
    with WorkerPool(1, timeout=2) as pool:
        failure, after = results(pool, ("stick", tmp_path), ("echo", 2))
        (pid,) = os.listdir(tmp_path)
        assert not is_running(pid)

    assert failure.worker_lost
    assert "timed out" in failure.reason
    assert after == 2


@pytest.mark.slow
def test_a_frozen_worker_times_out_even_when_its_task_does_not_fit_the_pipe():
    with WorkerPool(1, timeout=2) as pool:
        (pid,) = results(pool, ("pid",))
        os.kill(pid, signal.SIGSTOP)
        (failure,) = results(pool, ("echo", bytes(2 << 20)))

    assert "timed out" in failure.reason


def test_the_pool_gives_up_when_worker_after_worker_dies():
    with WorkerPool(1) as pool:
        failures = results(pool, *[("die",)] * 100)

    assert all(failure.worker_lost for failure in failures)
    assert sum("not tried" in failure.reason for failure in failures) > 80


def test_a_worker_that_cannot_start_is_the_tools_fault_and_says_why():
    with WorkerPool(1) as pool, pytest.raises(ToolError, match=r"status 1 .*No module named 'absent_module'"):
        list(pool.run("absent_module:work", [Task((), 1)]))


def test_results_of_an_abandoned_run_do_not_reach_the_next():
    with WorkerPool(1) as pool:
        next(pool.run(ACT, [Task(("echo", "old"), 1)] * 3))

        assert results(pool, *[("echo", "new")] * 3) == ["new"] * 3


def test_a_module_in_the_working_folder_does_not_run_in_a_worker(tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit(5)")
    monkeypatch.setattr(sys, "path", [os.path.abspath(entry) for entry in sys.path])
    monkeypatch.chdir(tmp_path)

    with WorkerPool(1) as pool:
        assert results(pool, ("echo", 1)) == [1]


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)])
def test_busy_workers_end_when_the_parent_is_killed_or_interrupted(tmp_path, send, number):
    # A shell that starts a job in the background makes it ignore SIGINT.
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + STUCK_PARENT
    parent = subprocess.Popen([sys.executable, "-c", script, tmp_path], start_new_session=True)
    try:
        wait_until(lambda: len(os.listdir(tmp_path)) == 2)
        send(parent.pid, number)

        assert parent.wait(60) == -number
        wait_until(lambda: not any(map(is_running, os.listdir(tmp_path))))
    finally:
        parent.kill()


def test_only_the_cpus_that_this_process_may_use_are_counted():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, allowed)

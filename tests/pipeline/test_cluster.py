"""A real scheduler and real worker processes, on 127.0.0.1."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from command import run
from many_ranks import table_bytes, write_ranks

import msprobe

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed")

# Run in a worker ahead of its work. The first worker to reach the call dies.
DYING = """
import os
from msprobe.comparison.measure import tensor_pairs
def measure_or_die(target, bench, measure=tensor_pairs.measure_pair):
    if target[1] == "Torch.cos.3.forward.output.0.npy" and "rank1" in target[0] and not os.path.exists("died"):
        open("died", "x").close()
        os.kill(os.getpid(), 9)
    return measure(target, bench)
tensor_pairs.measure_pair = measure_or_die
"""


@pytest.fixture
def cluster(tmp_path):
    """Yields the client, and a function that starts a worker in another working folder."""
    (home := tmp_path / "home").mkdir()
    options = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with ExitStack() as stack:
        client = stack.enter_context(distributed.Client(stack.enter_context(distributed.LocalCluster(**options))))

        def start(*preloads):
            wanted = len(client.nthreads()) + len(preloads)
            for number, preload in enumerate(preloads, wanted - len(preloads)):
                (home / f"preload{number}.py").write_text(preload)
                flags = f"--host 127.0.0.1 --no-nanny --no-dashboard --name w{number} --preload preload{number}.py"
                command = [
                    sys.executable,
                    "-m",
                    "distributed.cli.dask_worker",
                    client.scheduler.address,
                    *flags.split(),
                ]
                stack.callback(stack.enter_context(subprocess.Popen(command, cwd=home)).kill)
            client.wait_for_workers(wanted, timeout=60)

        yield client, start


@pytest.fixture
def words(tmp_path, monkeypatch):
    write_ranks(tmp_path, ranks=3, calls=40, faults={1: [20]})
    monkeypatch.chdir(tmp_path)
    return ["compare", "target", "bench", "-o"]


@pytest.mark.parametrize("preload", ["", DYING])
def test_the_tables_are_those_of_a_local_run_also_when_a_worker_dies(cluster, words, tmp_path, preload):
    client, start = cluster
    start(preload, preload)
    run(*words, "local")

    ran = run(*words, "out", "--scheduler", client.scheduler.address)

    assert ran.status == 1 and table_bytes(tmp_path / "out") == table_bytes(tmp_path / "local")
    assert len(table_bytes(tmp_path / "out")) == 3 and len(client.nthreads()) == (1 if preload else 2)
    assert msprobe.compare("target", "bench", scheduler=client).findings[0].call == "Torch.cos.20.forward"
    assert client.status == "running"


def test_workers_make_whole_tables_of_statistics_from_relative_paths(cluster, tmp_path, monkeypatch):
    client, start = cluster
    start("")
    write_ranks(tmp_path, ranks=3, steps=2, faults={1: [2]}, mode="statistics")
    monkeypatch.chdir(tmp_path)
    run("compare", "target", "bench", "-o", "local")
    monkeypatch.delattr("msprobe.pipeline.step_tables.make_table")  # so this process cannot make any

    ran = run("compare", "target", "bench", "-o", "out", "--scheduler", client.scheduler.address)

    assert ran.status == 1 and table_bytes(tmp_path / "out") == table_bytes(tmp_path / "local")
    assert list(client.run(os.getcwd).values()) == [str(tmp_path / "home")]


def test_a_worker_of_another_version_is_named(cluster, words, tmp_path):
    client, start = cluster
    start("", "import msprobe; msprobe.__version__ = '0.0.1'")

    ran = run(*words, "out", "--scheduler", client.scheduler.address)

    assert ran.status == 2 and "the worker w1 (tcp://127.0.0.1" in ran.stderr and "runs msprobe 0.0.1" in ran.stderr
    assert "w0" not in ran.stderr and not (tmp_path / "out").exists()


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs a path that differs by process")
def test_a_worker_that_cannot_see_the_dumps_is_named(cluster, words):
    client, start = cluster
    start("")

    ran = run("compare", "/proc/self/cwd/target", "bench", "--scheduler", client.scheduler.address)

    assert ran.status == 2 and "the worker w0" in ran.stderr and "cannot see /proc/self/cwd/target" in ran.stderr


def test_a_cluster_without_workers_does_not_hang(cluster, words):
    ran = run(*words, "out", "--scheduler", cluster[0].scheduler.address, "--timeout", 0.5)

    assert ran.status == 3 and "has had no worker" in ran.stderr and "--resume" in ran.stderr


@pytest.mark.parametrize("content", ["", "{}", "[1]", '{"address": 5}'])
def test_a_damaged_scheduler_file_is_refused(words, tmp_path, content):
    (tmp_path / "scheduler.json").write_text(content)

    ran = run(*words, "out", "--scheduler", "scheduler.json")

    assert ran.status == 2 and "cannot reach the Dask scheduler scheduler.json" in ran.stderr


def test_a_port_that_never_answers_is_refused(words, monkeypatch):
    monkeypatch.setattr("msprobe.core.pools.cluster._CONNECT_TIMEOUT", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as server:
        ran = run(*words, "out", "--scheduler", f"tcp://127.0.0.1:{server.getsockname()[1]}")

    assert ran.status == 2 and "dashboard" in ran.stderr


def test_a_frozen_worker_does_not_hang_the_start(cluster, words, monkeypatch):
    client, start = cluster
    start("")
    assert run(*words, "out", "--scheduler", client.scheduler.address, "--timeout", "inf").status == 1
    os.kill(*client.run(os.getpid).values(), signal.SIGSTOP)
    monkeypatch.setattr("msprobe.core.pools.cluster._CONNECT_TIMEOUT", 3)

    ran = run(*words, "out", "--scheduler", client.scheduler.address, "--timeout", 1)

    assert ran.status == 3 and "has not answered" in ran.stderr


def test_workers_that_finish_nothing_end_the_run_at_the_second_table(cluster, words):
    client, start = cluster
    start(
        "import time, msprobe.comparison.measure.tensor_pairs as pairs; pairs.measure_pair = lambda *_: time.sleep(600)"
    )

    ran = run(*words, "out", "--scheduler", client.scheduler.address, "--timeout", 0.5)

    assert ran.status == 3 and "finish nothing" in ran.stderr and "--resume" in ran.stderr

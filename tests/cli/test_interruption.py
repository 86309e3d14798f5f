import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from command import MSPROBE
from dump_builder import DumpBuilder
from small_runs import X, record

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def members(group):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, own_group = path.read_text().rpartition(")")[2].split()[:3]
            if int(own_group) == group and state != "Z":
                found.append(int(path.parent.name))
    return found


@contextlib.contextmanager
def halfway(folder, number, handling):
    """The command with rank 0 drafted, held at rank 1 by a log of rows that no pipe has room for."""
    for side in ("target", "bench"):
        record(folder / side / "rank0", "tensor")
        DumpBuilder(folder / side / "rank1").forward("Torch.cat.0.forward", [X, *range(5000)], [X]).save()
    with subprocess.Popen(
        [*MSPROBE, "compare", "target", "bench", "-tensor_log"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, handling),  # a background job inherits an ignored SIGINT
    ) as process:
        assert any(line.startswith(b"rank1 ") for line in process.stdout)
        assert len(members(process.pid)) > 1
        assert len(list(folder.glob("output/*/*.part"))) == 1
        yield process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "send", "status", "message"),
    [
        ("SIGINT", "killpg", 130, b"msprobe: interrupted\n"),  # Ctrl-C reaches the workers too
        ("SIGTERM", "kill", 143, b""),
        ("SIGHUP", "killpg", 129, b""),
    ],
)
def test_an_interrupted_run_leaves_no_process_and_no_file(tmp_path, name, send, status, message):
    number = signal.Signals[name]
    with halfway(tmp_path, number, signal.SIG_DFL) as process:
        getattr(os, send)(process.pid, number)
        _, stderr = process.communicate()

    assert (process.returncode, stderr) == (status, message)
    assert members(process.pid) == []
    assert list((tmp_path / "output").iterdir()) == []


@pytest.mark.slow
def test_under_nohup_the_run_outlives_its_terminal(tmp_path):
    with halfway(tmp_path, signal.SIGHUP, signal.SIG_IGN) as process:
        os.killpg(process.pid, signal.SIGHUP)
        process.communicate()

    assert (process.returncode, len(list(tmp_path.glob("output/compare_result_*")))) == (0, 2)

"""The recorder's tests once more, on the stand-in accelerator, which needs a process of its own."""

import os
import subprocess
import sys

import pytest
from check_device import TESTS, pytest_command
from recordings import since


@pytest.mark.slow
@since("2.10")
def test_the_recorder_works_on_a_device(tmp_path):
    command = [sys.executable, *pytest_command("stand-in"), "--basetemp", tmp_path / "tests", "-p", "no:cacheprovider"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}

    ran = subprocess.run(command, cwd=TESTS.parent, env=environment, capture_output=True, text=True, errors="replace")

    assert ran.returncode == 0, ran.stdout[-20_000:] + ran.stderr[-2000:]

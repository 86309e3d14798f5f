import shutil
import subprocess

import pytest
from command import run

COMPLETE = """
source ./script; COMP_WORDS=(msprobe "$@"); COMP_CWORD=$#
$(complete -p msprobe | sed 's/.*-F \\([^ ]*\\).*/\\1/'); echo "${COMPREPLY[@]}"
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("compa", "compare"),
        ("compare --resu", "--resume"),
        ("compare --fail-on w", "warning"),
        ("compare npu", "npu_dump"),
        ("profile di", "diff"),
    ],
)
def test_bash_completes_commands_flags_choices_and_paths(tmp_path, typed, offered):
    (tmp_path / "script").write_text(run("completion", "bash").stdout)
    (tmp_path / "npu_dump").mkdir()

    done = subprocess.run(
        ["bash", "-c", COMPLETE, "bash", *typed.split()], cwd=tmp_path, capture_output=True, text=True
    )

    assert done.stdout.split() == [offered], done.stderr

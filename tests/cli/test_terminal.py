"""The command on a real pseudo-terminal, and in a log."""

import contextlib
import fcntl
import math
import os
import pty
import re
import struct
import subprocess
import termios
import tty

import pytest
from command import MSPROBE, compare
from dump_builder import record_pair
from rich.cells import cell_len
from small_runs import CULPRIT, X, two_sides

from msprobe.cli.console import ProgressMeter

STYLE = re.compile(r"\x1b\[[0-9;]*m")
RED = re.compile(r"\x1b\[(1;)?31m")


def on_terminal(folder, **variables):
    """What `compare target bench` writes to a terminal of 80 x 24."""
    screen, device = pty.openpty()
    tty.setraw(device)
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    inherited = {key: value for key, value in os.environ.items() if not re.search("COLOR|COLUMNS|LINES|TTY_", key)}
    env = inherited | {"TERM": "xterm", "PYTHONUTF8": "1"} | variables
    command = [*MSPROBE, "compare", "target", "bench"]
    with subprocess.Popen(command, stdin=device, stdout=device, stderr=device, cwd=folder, env=env):
        os.close(device)
        written = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's stream with EIO
            while chunk := os.read(screen, 4096):
                written += chunk
    os.close(screen)
    return written.decode()


def test_a_terminal_gets_a_bar_by_bytes_that_gives_way_to_a_coloured_verdict(tmp_path):
    two_sides(tmp_path, "tensor", factor=20)

    bar, _, rest = on_terminal(tmp_path).rpartition("\r")

    assert re.search(r"comparing: +0%.*/192 .*B/s", bar)
    assert STYLE.sub("", rest).startswith("Verdict    error")
    assert RED.search(rest)
    assert CULPRIT in rest


def test_no_color_is_respected(tmp_path):
    two_sides(tmp_path, factor=20)

    written = on_terminal(tmp_path, NO_COLOR="1")

    assert CULPRIT in written
    assert set(STYLE.findall(written)) <= {"\x1b[0m", "\x1b[1m"}


@pytest.mark.parametrize("word", ["language_model.", "语言模型."])
def test_the_worst_of_runs_fits_one_screen(tmp_path, word):
    def record(builder, is_target):
        path = f"Module.{word * 10}"
        for n in range(30):
            output = X + n + 100 * is_target
            builder.forward(f"{path}fc{n}.Linear.forward.0", [X + n], [output], parent=path, line=f"self.{word * 30}")
        for n in range(5):
            builder.forward(f"{path}bad{n}.Linear.forward.0", [X], [{"type": "torch.Tensor", "shape": None}])
        builder.forward(f"{path}{'Ours' if is_target else 'Theirs'}.forward.0", [], [X[is_target:]])

    record_pair(tmp_path, record, "statistics")

    lines = STYLE.sub("", on_terminal(tmp_path)).splitlines()

    assert {"Verdict", "Rows", "Suspect", "Also", "Incomplete", "Files"} <= {line[:11].strip() for line in lines}
    assert sum(math.ceil(cell_len(line) / 80) for line in lines) < 24
    assert (tmp_path / lines[-1].strip()).is_file()


def test_text_from_a_dump_can_neither_steer_the_terminal_nor_forge_a_line(tmp_path):
    def record(builder, is_target):
        builder.forward("Torch.a\x1b[2J\nVerdict    pass.0.forward", [X], [X + 9 * is_target], line="\x1b]0;title\x07")

    ran = compare(tmp_path, *record_pair(tmp_path, record, "statistics"), "-tensor_log")

    assert "\x1b" not in ran.stdout
    assert re.findall(r"^Verdict +(\w+)", ran.stdout, re.MULTILINE) == ["error"]


def test_a_log_gets_plain_lines_in_place_of_the_bar(capsys):
    ProgressMeter(seconds_between_lines=0)("step0/rank1", 1_500_000_000, 4_000_000_000)

    assert capsys.readouterr() == ("", "comparing step0/rank1: 1.5 of 4.0 GB\n")


def test_a_reader_that_leaves_early_costs_neither_the_files_nor_the_status(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*MSPROBE, "compare", *two_sides(tmp_path), "-tensor_log"]
    done = subprocess.run(command, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)

    assert (done.returncode, done.stderr, len(list(tmp_path.glob("output/*")))) == (0, b"", 3)


def test_an_ascii_locale_can_print_any_path(tmp_path):
    command = [*MSPROBE, "compare", *two_sides(tmp_path), "-o", tmp_path / "结果"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})

    assert (done.returncode, done.stderr) == (0, b"")

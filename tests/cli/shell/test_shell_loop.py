"""The shell as a process of its own: on a pipe, and on a real pseudo-terminal."""

import os
import signal
import subprocess

import numpy as np
import pytest
from command import MSPROBE, run

SUMMARY = "[Shape: (4, 5)]"


def piped(text):
    return subprocess.run([*MSPROBE, "-f", "pytorch", "parse"], input=text, capture_output=True, timeout=120)


def test_no_mistake_ends_it_and_the_end_of_input_does(home):
    (home / "a.npy").rename(home / "my file.npy")
    lines = ["\ufeffhelp", "", "pt -h", "pt --wrong", "ls -l", "run touch x", 'pt "open', "pt \0", "# a comment"]
    lines += ['pt -n "my file.npy"', r"pt my\ file.npy[1, :2]"]

    ran = piped("\r\n".join(lines).encode().replace(b"ls -l", b"\xff"))

    assert ran.returncode == 0 and SUMMARY.encode() in ran.stdout and b"[Shape: (2,)]" in ran.stdout
    assert ran.stderr.count(b"msprobe: ") == 5 and b"Traceback" not in ran.stderr
    assert sorted(path.name for path in home.iterdir()) == ["my file.npy", "my file.npy.txt"]


@pytest.mark.parametrize(("text", "status"), [(b"", 0), (b"pt absent.npy\n", 2), (b"exit\npt absent.npy\n", 0)])
def test_from_a_pipe_the_status_is_the_last_commands(text, status):
    assert piped(text).returncode == status


@pytest.mark.slow
def test_a_finding_is_followed_up_in_three_commands(home):
    run("demo", "-o", home)

    ran = piped(b"open demo/target demo/bench\nshow matmul.12\ncn Torch.matmul.12.forward\n")

    assert b"demo.py:" in ran.stdout and b"the target is zero in [:, 174:176]" in ran.stdout


@pytest.fixture
def terminal():
    pexpect = pytest.importorskip("pexpect")
    children = []

    def start():
        environment = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        child = pexpect.spawn(
            MSPROBE[0],
            [*MSPROBE[1:], "parse"],
            env=environment,
            encoding="utf-8",
            timeout=60,
            dimensions=(50, 200),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        children.append(child)
        child.expect_exact("Parse >>>")
        return child

    yield start
    for child in children:
        child.close(force=True)


def enter(child, keys, answer):
    child.send(keys)
    child.expect_exact(answer)
    child.expect_exact("Parse >>>")


def complete(child, keys, rest):
    child.send(f"{keys}\t")
    child.expect_exact(rest)


@pytest.mark.slow
def test_tab_completes_commands_flags_paths_and_calls(terminal, home):
    run("demo", "-o", home)
    (home / "a.npy").rename(home / "my file.npy")
    child = terminal()

    complete(child, "pt --na", "me")
    complete(child, " my", "file.npy")
    enter(child, "\r", SUMMARY)
    complete(child, "ope", "n")
    complete(child, ' "demo/ta', "rget/")
    enter(child, '"\r', "39 calls")
    complete(child, "show Torch.matmul.12", ".forward")
    enter(child, "\r", "[24, 176]")


@pytest.mark.slow
def test_history_outlives_the_shell_and_ctrl_d_leaves_it(terminal):
    child = terminal()
    enter(child, "pt a.npy\r", SUMMARY)
    child.sendeof()
    child.read()
    assert child.wait() == 0

    enter(terminal(), "\x1b[A\r", SUMMARY)


def test_ctrl_c_cancels_the_line_or_the_command_and_nothing_more(terminal, home):
    np.lib.format.open_memmap("long.npy", "w+", np.uint8, (1 << 25,))
    child = terminal()

    child.send("half a line")
    child.expect_exact("line")
    child.sendintr()
    child.expect_exact("Parse >>>")
    child.send("pt long.npy --txt\r")
    child.expect_exact("Path: long.npy")  # it is now writing text, which takes seconds
    enter(child, "\x03", "interrupted")

    enter(child, "pt a.npy --no-txt\r", SUMMARY)
    assert sorted(path.name for path in home.iterdir()) == ["a.npy", "long.npy", "state"]

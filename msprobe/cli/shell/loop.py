"""Reading commands from a terminal or a pipe. No mistake ends it, and Ctrl-C cancels only the command."""

import gc
import io
import os
import shlex
import sys
from collections.abc import Iterator
from functools import partial

from msprobe.cli import console
from msprobe.cli.shell.command_table import Session
from msprobe.cli.status import ExitStatus, run_guarded
from msprobe.core.errors import UserError
from msprobe.core.files.user_state import state_folder

PROMPT = "Parse >>> "


def run_shell() -> int:
    """Run commands until the input ends. From a pipe, return the status of the last one."""
    gc.enable()  # other commands end before their garbage matters
    session, is_terminal = Session(), sys.stdin is not None and sys.stdin.isatty()
    status: int = ExitStatus.OK
    for line in _typed_lines(session) if is_terminal else _piped_lines():
        if (line := line.strip()) in ("exit", "quit", "exit()", "quit()"):
            return ExitStatus.OK
        if line and not line.startswith("#"):
            status = run_guarded(partial(_run_line, session, line))
    return ExitStatus.OK if is_terminal else status


def split_words(line: str) -> list[str]:
    """Split a line as a POSIX shell does, except that a slice may hold spaces without quotes."""
    words: list[str] = []
    for word in shlex.split(line):
        if words and words[-1].count("[") > words[-1].count("]") and words[-1].endswith((",", "[", ":")):
            words[-1] += word
        else:
            words.append(word)
    return words


def _run_line(session: Session, line: str) -> int:
    try:
        words = split_words(line)
    except ValueError as error:
        raise UserError(f"cannot split that line: {str(error).lower()}", remedy="close the quote") from None
    return session.run(words)


def _piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    return iter(sys.stdin or ())


def _typed_lines(session: Session) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory, History, InMemoryHistory
    from prompt_toolkit.shortcuts import CompleteStyle

    from msprobe.cli.shell.tab_completion import ShellCompleter

    file = state_folder() / "parse_history"
    history: History = FileHistory(str(file))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(file, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError:  # a container's home folder is often read-only
        history = InMemoryHistory()
    prompt: PromptSession[str] = PromptSession(
        PROMPT,
        history=history,
        completer=ShellCompleter(session),
        complete_while_typing=False,
        complete_style=CompleteStyle.READLINE_LIKE,
    )
    console.echo("help lists the commands, Tab completes, and Ctrl-D leaves.")
    while True:
        try:
            yield from prompt.prompt().splitlines()  # several, if they were pasted
        except KeyboardInterrupt:
            continue
        except EOFError:
            return

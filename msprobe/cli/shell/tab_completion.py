"""What Tab offers: commands, flags, paths, and the names in the open dump."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

from msprobe.cli.shell.command_table import BUILT_IN, COMMANDS, Session, parser_of

_LAST_WORD = re.compile(r"""(?:"[^"]*"?|'[^']*'?|\\.?|[^\s"'\\])*""")
_MOST = 500


class ShellCompleter(Completer):
    def __init__(self, session: Session) -> None:
        self._session = session

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        line = document.text_before_cursor
        words = [match[0] for match in _LAST_WORD.finditer(line) if match[0] or match.end() == len(line)]
        if len(words) > 1 and not words[-1] and line.endswith(words[-2]):  # the empty match after the last word
            words.pop()
        *earlier, typed = words
        begun = _unquoted(typed)
        fitting = (word for word in self._candidates(earlier, begun) if word.startswith(begun) and word.isprintable())
        for word in islice(fitting, _MOST):
            yield Completion(_text_to_append(typed, word[len(begun) :], is_whole=not word.endswith("/")), display=word)

    def _candidates(self, earlier: list[str], begun: str) -> Iterable[str]:
        if earlier in ([], ["help"]):
            return *COMMANDS, *BUILT_IN
        command, dump = earlier[0], self._session.dump
        if command not in COMMANDS:
            return ()
        options = parser_of(command)._option_string_actions
        if begun.startswith("-"):
            return options
        option = options.get(earlier[-1])
        if option and option.choices:
            return map(str, option.choices)
        takes_name = not (option and option.nargs != 0) or option.dest in ("name", "my_dump_path", "golden_dump_path")
        if command in ("list", "search", "show") and takes_name:
            return dump.calls if dump else ()
        return *_matching_paths(begun), *(dump.rows if dump and command in ("pt", "cn") and takes_name else ())


def _matching_paths(begun: str) -> Iterator[str]:
    folder, slash, start = begun.rpartition("/")
    with suppress(OSError, ValueError), os.scandir(os.path.expanduser(folder + slash) or ".") as entries:
        names = [f"{e.name}/" if e.is_dir() else e.name for e in entries if e.name.startswith(start)]
        yield from (folder + slash + name for name in sorted(names) if start or not name.startswith("."))


def _open_quote(typed: str) -> str:
    closed = re.sub(r"""\\.|"[^"]*"|'[^']*'""", "", typed)
    return next((character for character in closed if character in "\"'"), "")


def _unquoted(typed: str) -> str:
    try:
        return "".join(shlex.split(typed + _open_quote(typed)))
    except ValueError:
        return typed


def _text_to_append(typed: str, rest: str, is_whole: bool) -> str:
    if quote := _open_quote(typed):
        return rest + quote if is_whole else rest
    return re.sub(r"""[\s"'\\]""", r"\\\g<0>", rest)

"""Separating the functions that a shell script defines from the commands that it runs."""

import re

from msprobe.config.setups.shell_words import split_commands

Commands = list[list[str]]  # the words of each

_DEFINITION = re.compile(r"^[ \t]*(?:function[ \t]+([\w-]+)(?:[ \t]*\(\))?|([\w-]+)[ \t]*\(\))", re.MULTILINE)


def split_functions(script: str) -> tuple[Commands, dict[str, Commands]]:
    """Return the commands outside any function, and the body of each function."""
    outside: Commands = []
    functions: dict[str, Commands] = {}
    commands = split_commands(_DEFINITION.sub(r"function \1\2;", script))
    for words in commands:
        if words[0] != "function" or len(words) != 2:
            outside.append(words)
            continue
        body = functions[words[1]] = []
        depth = 0
        for inner in commands:
            body.append(inner)
            depth += inner.count("{") - inner.count("}")
            if depth <= 0:
                break
    return outside, functions

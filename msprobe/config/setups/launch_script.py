"""The arguments and variables that a launch script gives its training. The script is read, and never run."""

import re
from pathlib import Path

from msprobe.config.setups.command_line import parse_arguments, tree_or_text
from msprobe.config.setups.fixed_lists import VARIABLES
from msprobe.config.setups.launchers import SIZE_VARIABLES, Launch, find_inner_script, find_launch
from msprobe.config.setups.model import Section, Settings, Setup, flatten
from msprobe.config.setups.shell_functions import Commands, split_functions
from msprobe.config.setups.shell_words import (
    ShellError,
    expand_text,
    expand_value,
    expand_word,
    here_documents,
)
from msprobe.config.setups.text_lines import read_lines
from msprobe.core.credentials import MASK, is_credential, mask_command, mask_settings
from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, regular_file_size

_MAX_BYTES = 1 << 20
_MAX_CALLS = 1000  # of functions, `eval` and `bash -c`
_KEYWORDS = ("then", "else", "do", "{", "}", "!", "export", "local", "declare", "readonly", "-a", "-i", "-x", "-r")
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_DEFAULT = re.compile(r'"?\$\{(\w+):?=.*', re.DOTALL)  # `: ${NAME:=value}` sets the variable
_GIVEN_VARIABLE = re.compile(r"""\b(\w+)(?:=|":\s*"?)([^"]*)""")  # as `env` takes it, or Ray in JSON


def read_launch_script(path: Path) -> Setup:
    """Return the arguments of every command that starts Python or a launcher, and the listed variables."""
    with reading_from(path):
        if regular_file_size(path) > _MAX_BYTES:
            raise UserError(f"{path} is too long for a launch script", remedy="check that this is the file you meant")
    text = "\n".join(read_lines(path))
    script = _Script()
    try:
        script.follow(text)
        script.follow_uncalled_functions()
        written = _written_json(text, script.variables)
    except (ShellError, RecursionError) as error:
        raise UserError(f"{path}: {error}", remedy="check the script with bash -n") from None
    if not script.has_command:
        raise UserError(
            f"{path} has no command that starts python, torchrun or another launcher",
            remedy="name the script that starts the training, or the training's log",
        )
    listed = {name: " ".join(value) for name, value in script.variables.items() if name in VARIABLES}
    arguments = parse_arguments(script.arguments) | script.choices() | written
    masked = mask_settings({"arguments": arguments, "variables": listed})
    return {Section.ARGUMENTS: masked["arguments"], Section.VARIABLES: masked["variables"]}


def _written_json(script: str, variables: dict[str, list[str]]) -> Settings:
    """Return the settings in the here-documents that hold JSON, which is how scripts write DeepSpeed's config."""
    texts = [expand_text(text, variables) for text in here_documents(script) if text.lstrip().startswith("{")]
    trees = (tree_or_text(" ".join(text.split())) for text in texts)
    return flatten({f"here-document {number}": tree for number, tree in enumerate(trees, 1)})


class _Script:
    """Follows a script's commands from top to bottom, through every branch."""

    def __init__(self) -> None:
        self.variables: dict[str, list[str]] = {}
        self.arguments: list[str] = []
        self.has_command = False
        self._conditions: list[list[str]] = []  # the variables that each open `if`, `case` or `for` depends on
        self._choices: dict[str, list[str]] = {}
        self._functions: dict[str, Commands] = {}
        self._called: set[str] = set()
        self._secret_words: list[tuple[str, str]] = []  # each as it was given, and masked
        self._calls = 0

    def follow(self, text: str) -> None:
        commands, functions = split_functions(text)
        self._functions |= functions
        self._follow_commands(commands)

    def follow_uncalled_functions(self) -> None:
        """Follow the functions that no command names. A variable or another process may still call them."""
        for name in list(self._functions):
            if name not in self._called:
                self._call(name, [])

    def choices(self) -> Settings:
        """Return, as `$NAME`, the variables that choose a branch or are set in one. No reader knows which is taken."""
        shown = {name: [self._unless_secret(value) for value in values] for name, values in self._choices.items()}
        return {f"${name}": values[0] if len(values) == 1 else values for name, values in shown.items()}

    def _unless_secret(self, value: str) -> str:
        """Mask a variable's value if a command took it as a credential. A short one may be in that by chance."""
        is_secret = len(value) > 4 and any(value in word and value not in rest for word, rest in self._secret_words)
        return MASK if is_secret else value

    def _follow_commands(self, commands: Commands) -> None:
        self._calls += 1
        if self._calls > _MAX_CALLS:
            raise ShellError(f"it makes more than {_MAX_CALLS} calls of functions, eval or bash -c")
        for before, words in zip([[""], *commands], commands, strict=False):
            is_guarded = before[0] in ("[", "[[", "test")  # `[ $A = 1 ] && B=2`
            if is_guarded:
                self._follow_branch(["if", *before])
            self._follow_words(words)
            if is_guarded:
                self._follow_branch(["fi"])

    def _call(self, name: str, arguments: list[str]) -> None:
        body = self._functions.pop(name)  # so that a function which calls itself is followed once
        outer = {key: self.variables.pop(key) for key in list(self.variables) if key == "@" or key.isdigit()}
        given = {str(place): [word] for place, word in enumerate(arguments, 1)} | {"@": arguments}
        self.variables |= given
        self._follow_commands(body)
        self.variables = {key: value for key, value in self.variables.items() if key not in given} | outer
        self._functions[name] = body
        self._called.add(name)

    def _follow_words(self, words: list[str]) -> None:
        while words and words[0] in _KEYWORDS:
            words = words[1:]
        if words and words[0] in ("if", "elif", "case", "for", "while", "fi", "esac", "done"):
            self._follow_branch(words)
            words = words[1:] if words[0] == "if" else []
        while words and (assigned := _ASSIGNMENT.fullmatch(words[0])):
            words = self._assign(assigned, words[1:])
        if words[:1] == ["let"]:
            for formula in filter(None, map(_ASSIGNMENT.fullmatch, self._expanded(words[1:]))):
                self._follow_words([f"{formula[1]}=$(({formula[3]}))"])
        elif words[:1] == [":"]:
            for default in filter(None, map(_DEFAULT.fullmatch, words)):
                self._follow_words([f"{default[1]}={default[0]}"])
        elif words:
            self._follow_command(self._expanded(words))

    def _follow_branch(self, words: list[str]) -> None:
        tested = re.findall(r"\$\{?(\w+)", " ".join(words))
        if words[0] in ("fi", "esac", "done"):
            del self._conditions[-1:]
        elif words[0] == "elif" and self._conditions:
            self._conditions[-1] += tested
        else:
            self._conditions.append(tested)
        if words[0] == "for" and words[2:3] == ["in"]:
            self.variables[words[1]] = self._expanded(words[3:])

    def _assign(self, assigned: re.Match[str], following: list[str]) -> list[str]:
        """Set a variable, and return the words that follow the assignment."""
        name, is_added, text = assigned.groups()
        earlier = self.variables.get(name, []) if is_added else []
        if text == "(":
            value, following = earlier + self._expanded(following), []
        else:
            value = ["".join(earlier) + expand_value(text, self.variables)]
        if self._conditions and name in self.variables:
            self._add_choice(name)
        self.variables[name] = [MASK] if is_credential(name, " ".join(value)) else value
        if self._conditions:
            self._add_choice(name)
            self._add_conditions()
        return following

    def _follow_command(self, words: list[str]) -> None:
        if words[:1] == ["unset"]:
            self._unset(words[1:])
        elif words and words[0] in self._functions:
            self._call(words[0], words[1:])
        elif (inner := find_inner_script(words)) is not None:
            self._set_given_variables([word for word in words if word not in inner])
            self.follow(inner)
        elif launch := find_launch(words):
            self._follow_launch(launch)

    def _follow_launch(self, launch: Launch) -> None:
        self._set_given_variables(launch.wrapper)
        masked = mask_command(launch.arguments)
        self._secret_words += [pair for pair in zip(launch.arguments, masked, strict=True) if pair[0] != pair[1]]
        self.arguments += [*masked, "--"]
        self.has_command = True
        for name in SIZE_VARIABLES:
            if launch.is_sized_by_variables and name in self.variables:
                self._add_choice(name)
        self._add_conditions()

    def _set_given_variables(self, words: list[str]) -> None:
        for name, value in (given for word in words for given in _GIVEN_VARIABLE.findall(word)):
            if name in VARIABLES or name in SIZE_VARIABLES:
                self.variables[name] = [value]

    def _unset(self, names: list[str]) -> None:
        if not self.has_command:  # after the training, it only cleans up
            self.variables = {name: value for name, value in self.variables.items() if name not in names}

    def _add_conditions(self) -> None:
        for name in [name for tested in self._conditions for name in tested if name in self.variables]:
            self._add_choice(name)

    def _add_choice(self, name: str) -> None:
        value = " ".join(mask_command(" ".join(self.variables[name]).split()))
        if value not in self._choices.setdefault(name, []):
            self._choices[name].append(value)

    def _expanded(self, words: list[str]) -> list[str]:
        return [each for word in words for each in expand_word(word, self.variables)]

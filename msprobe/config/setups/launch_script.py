"""The arguments and variables that a launch script gives its training. The script is read, and never run."""

import re
from pathlib import Path

from msprobe.config.setups.command_line import parse_arguments, tree_or_text
from msprobe.config.setups.fixed_lists import VARIABLES
from msprobe.config.setups.launchers import SIZE_VARIABLES, Launch, find_inner_script, find_launch
from msprobe.config.setups.model import Section, Settings, Setup, flatten
from msprobe.config.setups.shell_words import (
    ShellError,
    expand_text,
    expand_value,
    expand_word,
    here_documents,
    split_commands,
)
from msprobe.config.setups.text_lines import read_lines
from msprobe.core.credentials import MASK, is_credential, mask_command, mask_settings
from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, regular_file_size

_MAX_BYTES = 1 << 20
_MAX_INNER_SCRIPTS = 100
_KEYWORDS = ("then", "else", "do", "{", "}", "!", "export", "local", "declare", "readonly", "-a", "-i", "-x", "-r")
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_DEFAULT = re.compile(r'"?\$\{(\w+):?=.*', re.DOTALL)  # `: ${NAME:=value}` sets the variable
_FUNCTION = re.compile(r"^[ \t]*(?:function[ \t]+(\w+)|(\w+)[ \t]*\(\))", re.MULTILINE)
_GIVEN_VARIABLE = re.compile(r"""\b(\w+)(?:=|":\s*"?)([^"]*)""")  # as `env` takes it, or Ray in JSON


def read_launch_script(path: Path) -> Setup:
    """Return the arguments of every command that starts Python or a launcher, and the listed variables."""
    with reading_from(path):
        if regular_file_size(path) > _MAX_BYTES:
            raise UserError(f"{path} is too long for a launch script", remedy="check that this is the file you meant")
    text = "\n".join(read_lines(path))
    script = _Script(functions={"".join(names) for names in _FUNCTION.findall(text)})
    try:
        script.follow(text)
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

    def __init__(self, functions: set[str]) -> None:
        self.variables: dict[str, list[str]] = {}
        self.arguments: list[str] = []
        self.has_command = False
        self._conditions: list[list[str]] = []  # the variables that each open `if`, `case` or `for` depends on
        self._choices: dict[str, list[str]] = {}
        self._functions = functions
        self._secret_words: list[tuple[str, str]] = []  # each as it was given, and masked
        self._inner_scripts = 0

    def follow(self, text: str) -> None:
        for words in split_commands(text):
            self._follow_words(words)

    def choices(self) -> Settings:
        """Return, as `$NAME`, the variables that choose a branch or are set in one. No reader knows which is taken."""
        shown = {name: [self._unless_secret(value) for value in values] for name, values in self._choices.items()}
        return {f"${name}": values[0] if len(values) == 1 else values for name, values in shown.items()}

    def _unless_secret(self, value: str) -> str:
        """Mask a variable's value if a command took it as a credential. A short one may be in that by chance."""
        is_secret = len(value) > 4 and any(value in word and value not in rest for word, rest in self._secret_words)
        return MASK if is_secret else value

    def _follow_words(self, words: list[str]) -> None:
        while words and words[0] in _KEYWORDS:
            words = words[1:]
        if words and words[0] in ("if", "elif", "case", "for", "while", "fi", "esac", "done"):
            self._follow_branch(words)
            words = words[1:] if words[0] == "if" else []
        while words and (assigned := _ASSIGNMENT.fullmatch(words[0])):
            words = self._assign(assigned, words[1:])
        if words[:1] == [":"]:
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
        elif words[1:] and words[0] in self._functions:  # what its `$1` stands for
            self.variables[words[0]] = words[1:]
            self._add_choice(words[0])
        elif (inner := find_inner_script(words)) is not None:
            self._inner_scripts += 1
            if self._inner_scripts > _MAX_INNER_SCRIPTS:
                raise ShellError(f"it runs more than {_MAX_INNER_SCRIPTS} texts with eval or bash -c")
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

"""The arguments and variables that a launch script gives its training. The script is read, and never run."""

import re
from pathlib import Path

from msprobe.config.setups.command_line import parse_arguments
from msprobe.config.setups.fixed_lists import VARIABLES
from msprobe.config.setups.model import Section, Settings, Setup
from msprobe.config.setups.shell_words import ShellError, expand_value, expand_word, split_commands
from msprobe.config.setups.text_lines import read_lines
from msprobe.core.credentials import MASK, is_credential, mask_command, mask_settings
from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, regular_file_size

_MAX_BYTES = 1 << 20
_LAUNCHER = re.compile(
    r"(.*/)?(python[\d.]*|torchrun|msrun|deepspeed|accelerate|llamafactory-cli|swift|megatron|vllm|\S+\.py|\S+\.sh)"
)
# These start the launcher that follows them.
_WRAPPERS = ("ray", "srun", "mpirun", "nohup", "env", "exec", "time", "timeout", "uv", "numactl", "taskset", "msprobe")
_SHELLS = ("bash", "sh")
_KEYWORDS = ("then", "else", "do", "{", "}", "!", "export", "local", "declare", "readonly", "-a", "-x", "-r")
_ASSIGNMENT = re.compile(r"(\w+)(\+?)=(.*)", re.DOTALL)
_MODULES_OF_LAUNCHERS = ("torch.distributed.launch", "torch.distributed.run")


def read_launch_script(path: Path) -> Setup:
    """Return the arguments of every command that starts Python or a launcher, and the listed variables."""
    with reading_from(path):
        if regular_file_size(path) > _MAX_BYTES:
            raise UserError(f"{path} is too long for a launch script", remedy="check that this is the file you meant")
    script = _Script()
    try:
        for words in split_commands("\n".join(read_lines(path))):
            script.follow(words)
    except (ShellError, RecursionError) as error:
        raise UserError(f"{path}: {error}", remedy="check the script with bash -n") from None
    if not script.has_command:
        raise UserError(
            f"{path} has no command that starts python, torchrun or another launcher",
            remedy="name the script that starts the training, or the training's log",
        )
    listed = {name: " ".join(value) for name, value in script.variables.items() if name in VARIABLES}
    masked = mask_settings({"arguments": parse_arguments(script.arguments) | script.choices(), "variables": listed})
    return {Section.ARGUMENTS: masked["arguments"], Section.VARIABLES: masked["variables"]}


class _Script:
    """Follows a script's commands from top to bottom, through every branch."""

    def __init__(self) -> None:
        self.variables: dict[str, list[str]] = {}
        self.arguments: list[str] = []
        self.has_command = False
        self._conditions: list[list[str]] = []  # the variables that each open `if`, `case` or `for` depends on
        self._choices: dict[str, list[str]] = {}

    def follow(self, words: list[str]) -> None:
        while words and words[0] in _KEYWORDS:
            words = words[1:]
        if words and words[0] in ("if", "elif", "case", "for", "while", "fi", "esac", "done"):
            self._follow_branch(words)
            words = words[1:] if words[0] == "if" else []
        while words and (assigned := _ASSIGNMENT.fullmatch(words[0])):
            words = self._assign(assigned, words[1:])
        self._follow_command(self._expanded(words))

    def choices(self) -> Settings:
        """Return, as `$NAME`, the variables that choose a branch or are set in one. No reader knows which is taken."""
        return {f"${name}": values[0] if len(values) == 1 else values for name, values in self._choices.items()}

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
        if not words or not (words[0] in (*_WRAPPERS, *_SHELLS) or _LAUNCHER.fullmatch(words[0])):
            return
        start = next((place for place, word in enumerate(words) if _LAUNCHER.fullmatch(word)), None)
        if start is None or words[start + 1 : start + 2] == ["-c"]:
            return
        for assigned in filter(None, map(_ASSIGNMENT.fullmatch, words[:start])):  # as `env` takes them
            self.variables[assigned[1]] = [assigned[3]]
        arguments = words[start + 1 :]
        if arguments[:1] == ["-m"] and "".join(arguments[1:2]) in _MODULES_OF_LAUNCHERS:
            arguments = arguments[2:]
        self.arguments += [*mask_command(arguments[arguments[:1] == ["-u"] :]), "--"]
        self.has_command = True
        self._add_conditions()

    def _add_conditions(self) -> None:
        for name in [name for tested in self._conditions for name in tested if name in self.variables]:
            self._add_choice(name)

    def _add_choice(self, name: str) -> None:
        value = " ".join(mask_command(" ".join(self.variables[name]).split()))
        if value not in self._choices.setdefault(name, []):
            self._choices[name].append(value)

    def _expanded(self, words: list[str]) -> list[str]:
        return [each for word in words for each in expand_word(word, self.variables)]

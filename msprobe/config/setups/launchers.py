"""Which commands of a script start a training, and which of their words are its arguments."""

import re
from typing import NamedTuple

_LAUNCHER = re.compile(
    r"(.*/)?(python[\d.]*|torchrun|msrun|deepspeed|accelerate|llamafactory-cli|swift|megatron|vllm|\S+\.py|\S+\.sh)"
)
# These start the command that follows them.
_WRAPPERS = (
    *("bash", "sh", "env", "exec", "nohup", "setsid", "sudo", "time", "timeout", "numactl", "taskset", "stdbuf"),
    *("ray", "srun", "mpirun", "uv", "conda", "docker", "singularity", "apptainer", "nsys", "msprobe"),
)
_SHELL_OPTION = re.compile(r"-[a-z]*c")  # as in `bash -lc`
_PYTHON_OPTION = re.compile(r"-[uBEIsS]+|-W.+")
_MODULES_OF_LAUNCHERS = ("torch.distributed.launch", "torch.distributed.run", "accelerate.commands.launch")
# The script may follow these, whereas a `.py` file after any other flag is that flag's value.
_SWITCHES = re.compile(r"--(standalone|use[-_]env|no[-_]local[-_]rank|multi[-_]gpu|cpu|use[-_](deepspeed|fsdp))")
_MODULES_OF_TOOLS = ("pip", "venv", "wandb")
_USUAL_SUBCOMMANDS = {"llamafactory-cli": "train", "accelerate": "launch"}
# These take the number of processes from variables, where the others take flags.
_SIZED_BY_VARIABLES = ("llamafactory-cli", "swift", "megatron")
SIZE_VARIABLES = ("NPROC_PER_NODE", "NNODES")


class Launch(NamedTuple):
    wrapper: list[str]  # the words before the launcher
    arguments: list[str]
    is_sized_by_variables: bool


def find_launch(words: list[str]) -> Launch | None:
    """Split a command at its launcher, or return None if it starts no training."""
    start = next((place for place, word in enumerate(words) if _LAUNCHER.fullmatch(word)), None)
    if start is None or (start and not _is_wrapper(words[0])):
        return None
    launcher, arguments = words[start].rpartition("/")[2], words[start + 1 :]
    while launcher.startswith("python") and arguments and _PYTHON_OPTION.fullmatch(arguments[0]):
        arguments = arguments[1:]
    module = "".join(arguments[1:2]) if arguments[:1] == ["-m"] else None
    if module in _MODULES_OF_TOOLS or (launcher.startswith("python") and arguments[:1] == ["-c"]):
        return None
    if module in _MODULES_OF_LAUNCHERS:
        arguments = arguments[2:]
    elif arguments[:1] == [_USUAL_SUBCOMMANDS.get(launcher)]:
        arguments = arguments[1:]
    if not launcher.endswith(".py"):
        arguments = _without_script(arguments)
    if launcher == "vllm" and arguments[:1] == ["serve"] and not "".join(arguments[1:2]).startswith("-"):
        arguments = ["serve", "--model", *arguments[1:]]  # a model's name, such as `org/name`, looks like a folder
    if words[0] == "mpirun" and "-np" in words[:start]:
        arguments = [*words[words.index("-np") :][:2], "--", *arguments]
    return Launch(words[:start], arguments, launcher in _SIZED_BY_VARIABLES)


def find_inner_script(words: list[str]) -> str | None:
    """Return the text that `eval` or `bash -c` runs, or None for any other command."""
    if words[:1] == ["eval"]:
        return " ".join(words[1:])
    if words and _is_wrapper(words[0]):
        for shell, option, text in zip(words, words[1:], words[2:], strict=False):
            if shell.rpartition("/")[2] in ("bash", "sh") and _SHELL_OPTION.fullmatch(option):
                return text
    return None


def _without_script(arguments: list[str]) -> list[str]:
    """Put `--` in the script's place. A later `.py` file is an argument, such as the config of nanoGPT or MMEngine."""
    for place, (before, word) in enumerate(zip(["", *arguments], arguments, strict=False)):
        if word in ("-m", "--module"):
            break
        is_value = re.fullmatch(r"--?\w[\w-]*", before) and not _SWITCHES.fullmatch(before)
        if word.endswith(".py") and "=" not in word and not is_value:
            return [*arguments[:place], "--", *arguments[place + 1 :]]
    return arguments


def _is_wrapper(word: str) -> bool:
    """Say whether a word starts the command after it. A variable that the script does not set, as `$PYTHON`, may."""
    return word.rpartition("/")[2] in _WRAPPERS or word.startswith("$")

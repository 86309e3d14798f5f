"""What the name of a saved row says of its call, and the path of a saved table of its step and rank."""

import re
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.dump.model import Format, Phase, Role
from msprobe.dump.names import parse_call_name
from msprobe.dump.read.bare_files import KERNEL_FILE

_NUMBER = "[0-9]{1,18}"
_ROLES = {
    "input": Role.INPUT,
    "kwargs": Role.INPUT,
    "parameters": Role.PARAMETER,
    "buffers": Role.PARAMETER,
    "output": Role.OUTPUT,
}
# An API is `Torch.tanh.0.backward.output.0`, and a module `Module.fc.Linear.backward.0.output.0`.
_CALL_ROW = re.compile(
    rf"(?P<call>.+\.(?:forward|backward)(?:\.{_NUMBER})?)\.(?P<slot>(?:{'|'.join(_ROLES)})(?:\..*)?)"
)
# 8.x gives a record of parameters' gradients no number, and 26.x does.
_RESULT_ROW = re.compile(rf"(?P<call>.+\.parameters_grad(?:\.{_NUMBER}(?=\.))?|.+?\.debug)(?:\.(?P<slot>.*))?")
_KERNEL_ROW = re.compile(rf"(?P<call>.+\.{_NUMBER})\.(?P<slot>(?:input|output)\.{_NUMBER})")

_STAMP = re.compile(r"_[0-9]{14}.*")
_GRAPH_PLACE = re.compile(rf"(?<=compare_result)_(?P<rank>{_NUMBER})_(?P<step>{_NUMBER})$")
_PLACE_WORD = re.compile(rf"(?<![a-z])(step|rank|proc)_?({_NUMBER})")


class RowName(NamedTuple):
    call: str
    operator: str
    number: int
    phase: Phase
    slot: str
    role: Role
    format: Format = Format.RECORDS
    time: int = 0  # at which a graph's kernel ran, where the name says so


def parse_row_name(name: str) -> RowName:
    """Split the name of a row. A name of no known form is taken for a tensor that was saved by hand."""
    if found := _CALL_ROW.fullmatch(name):
        word, dot, rest = found["slot"].partition(".")
        # The files of keyword tensors are named with `kwargs`, and the rows after them.
        slot = f"input{dot}{rest}" if word == "kwargs" else found["slot"]
        return RowName(found["call"], *parse_call_name(found["call"]), slot, _ROLES[word])
    if found := KERNEL_FILE.fullmatch(re.split(r"[/\\]", name)[-1]):
        call, slot = f"{found['name']}.{found['task']}", f"{found['side']}.{found['slot']}"
        operator, role = f"Kernel.{found['type']}", Role(found["side"])
        return RowName(call, operator, 0, Phase.FORWARD, slot, role, Format.GRAPH, int(found["time"]))
    if found := _RESULT_ROW.fullmatch(name):
        return RowName(found["call"], *parse_call_name(found["call"]), found["slot"] or "", Role.OUTPUT)
    if found := _KERNEL_ROW.fullmatch(name):  # a table of a graph's statistics leaves out the kernel's type
        role = Role(found["slot"].partition(".")[0])
        return RowName(found["call"], "Kernel.", 0, Phase.FORWARD, found["slot"], role, Format.GRAPH)
    return RowName(name, name, 0, Phase.SAVED, "", Role.OUTPUT, Format.LOOSE)


def locate_table(path: Path) -> tuple[str, Place]:
    """Return what a table's path shares with those of its run's other tables, and its step and rank.

    mindstudio-probe compares one step at a time, and names no step. Only a folder such as `step3` can then tell it.
    """
    text = str(path.with_name(_STAMP.sub("", path.stem) or path.name))
    numbers = {word: int(number) for word, number in _PLACE_WORD.findall(text)}
    if found := _GRAPH_PLACE.search(text):
        numbers, text = {"step": int(found["step"]), "rank": int(found["rank"])}, text[: found.start()]
    label = tuple(f"{word}{numbers[word]}" for word in ("step", "rank") if word in numbers)
    return _PLACE_WORD.sub(r"\1", text), Place(numbers.get("step"), numbers.get("rank"), label)

"""Reading one rank's dump into a `RankRun`. This runs in a worker, so that the command holds only the result."""

import os
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from msprobe.comparison.alignment.recomputed_calls import link_marked_calls, link_unmarked_calls
from msprobe.comparison.arrange.rank_runs import (
    ROOT,
    ModuleCall,
    Part,
    Pass,
    Placement,
    RankRun,
    Record,
    Stage,
    looks_up_ids,
)
from msprobe.core.dtypes import Dtype, coarser
from msprobe.core.errors import UserError
from msprobe.dump.model import Call, Constant, Dump, Malformed, Phase, Role, Tensor, Value, dtype_of
from msprobe.dump.names import without_wrappers
from msprobe.dump.read.dump_json import attach_parents, attach_stacks, read_dump
from msprobe.dump.read.layout_file import RankLayout, read_layout
from msprobe.dump.read.records import RecordReader
from msprobe.operators.arguments import argument_of
from msprobe.operators.entry import Family
from msprobe.operators.table import bare_name, family_of

_Extras = tuple[tuple[int, int] | None, Placement | None]


def read_rank(path: Path, rank: int, has_chunks: bool) -> RankRun:
    """Read a rank's step. `has_chunks` says that the model is a list, for a dump that does not record this."""
    extras: dict[int, _Extras] = {}

    def keep_extras(value: Value, leaf: dict[str, Any]) -> None:
        if "row_sums" in leaf or "placement" in leaf:
            extras[id(value)] = _parse_extras(leaf, f"{value.name} in {path}")

    records, layout = RecordReader(keep_extras), read_layout(path)
    dump = read_dump(path, records=records)
    attach_stacks(dump)
    attach_parents(dump)
    (link_unmarked_calls if dump.is_original else link_marked_calls)(dump.calls)
    roots = [records.read(recorded.name, recorded.record) for recorded in layout.passes]
    stages = _Grouping(dump, rank, layout, extras, has_chunks).run(roots)
    layout.passes = []
    return RankRun(replace(dump, calls=[], module_spans=None), stages)


def _parse_extras(leaf: dict[str, Any], where: str) -> _Extras:
    try:
        sums, placed = leaf.get("row_sums"), leaf.get("placement")
        placement = None
        if placed:
            start, flat_start = placed.get("start"), placed.get("flat_start")
            averaged = placed.get("averaged_over")
            placement = Placement(
                tuple(map(int, placed["whole_shape"])),
                None if start is None else tuple(map(int, start)),
                None if flat_start is None else int(flat_start),
                1 / len(averaged) if averaged else 1.0 if placed.get("summed_over") else None,
            )
        return (int(sums[0]), int(sums[1])) if sums else None, placement
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise UserError(f"the record of {where} is damaged", remedy="copy the dump again") from None


class _Grouping:
    """Sorts one dump's records into stages and passes."""

    def __init__(self, dump: Dump, rank: int, layout: RankLayout, extras: dict[int, _Extras], has_chunks: bool) -> None:
        self._dump, self._rank, self._layout, self._extras = dump, rank, layout, extras
        self._folder = os.path.abspath(dump.path.parent)
        paths = [_path_and_class(call)[0] for call in dump.calls if call.is_module]
        is_list = has_chunks or (
            bool(paths) and all(".module." in f"{path}."[:12] and path[0].isdecimal() for path in paths)
        )
        self._is_list = any(recorded.model for recorded in layout.passes) if layout.passes else is_list
        self._stages: dict[str, Stage] = {}
        self._forwards: dict[tuple[str, int], ModuleCall] = {}
        self._by_name: dict[str, ModuleCall] = {}
        self._counts: Counter[tuple[object, ...]] = Counter()
        self._tensors: dict[tuple[int, bool], tuple[Tensor, int]] = {}
        self._wires: dict[str | None, Dtype] = {}  # by the name of the module call around the collective
        self._received: Dtype | None = None
        self._senders: dict[int, None] = {}
        self._latest: Pass | None = None
        self._is_in_pass = False

    def run(self, roots: list[Call]) -> list[Stage]:
        recorded = list(zip(self._layout.passes, roots, strict=True))
        begun = {each.first: each.model for each, _ in recorded if each.end > each.first}
        ended = {each.end - 1: (each.model, root) for each, root in recorded if each.end > each.first}
        for index, call in enumerate(self._dump.calls):
            if index in begun:
                stage, self._is_in_pass = self._stage(begun[index]), True
                if not stage.passes or stage.passes[-1].root:  # or else the calls that prepare its input have begun it
                    self._begin_pass(stage)
            if call.is_module:
                self._add(call)
            elif call.phase is Phase.FORWARD:
                self._note_api_call(call)
            if index in ended:
                self._add_root(*ended[index])
                self._is_in_pass = False
        for call in self._dump.calls:
            if (own := self._by_name.get(call.name)) and not call.first_run:
                own.parent, own.wire = self._by_name.get(call.parent or ""), self._wires.get(call.name)
        for stage in self._stages.values():
            stage.senders, stage.wire = tuple(self._senders), self._received
        return [stage for stage in self._stages.values() if stage.passes]

    def _stage(self, prefix: str) -> Stage:
        return self._stages.setdefault(prefix, Stage(self._rank, prefix, self._layout))

    def _begin_pass(self, stage: Stage) -> Pass:
        self._latest = Pass(stage)
        stage.passes.append(self._latest)
        return self._latest

    def _add(self, call: Call) -> None:
        path, class_name = _path_and_class(call)
        prefix = f"{path.partition('.')[0]}." if self._is_list else ""
        stage, path = self._stage(prefix), without_wrappers(path.removeprefix(prefix))
        path = ROOT if path == "root" else path
        if call.phase is Phase.FORWARD:
            self._add_forward(call, stage, path, class_name)
        elif call.phase is Phase.BACKWARD:
            if (forward := self._forwards.get((call.operator, call.number))) and path != ROOT:
                own = replace(forward, record=Record.BACKWARD, parts=self._parts(call), forward=forward)
                forward.within.backward.append(own)
                self._by_name[call.name] = own
        elif stage.passes:
            record = Record.REDUCED if call.is_for_optimizer else Record.GRADIENTS
            number = self._count(stage, record, path)
            stage.gradients.append(ModuleCall(record, path, class_name, self._parts(call), stage.passes[0], number))

    def _add_forward(self, call: Call, stage: Stage, path: str, class_name: str) -> None:
        if call.first_run or call.recomputed:  # the backward records of a reentrant checkpoint belong to this run
            if first := self._by_name.get(call.first_run or ""):
                self._forwards[call.operator, call.number] = first
            return
        parts = self._parts(call)
        if not stage.passes or self._begins_pass(stage.passes[-1], path, parts):
            self._begin_pass(stage)
        within = stage.passes[-1]
        if path == ROOT and (root := within.root):  # DDP's wrapper, and the model inside it
            self._by_name[call.name] = root
            return
        own = ModuleCall(Record.FORWARD, path, class_name, parts, within, self._count(within, path))
        own.stack = call.stack
        within.forward.append(own)
        self._forwards[call.operator, call.number] = self._by_name[call.name] = own

    def _add_root(self, prefix: str, root: Call) -> None:
        within = self._stage(prefix).passes[-1]
        if not within.root:
            within.forward.append(ModuleCall(Record.FORWARD, ROOT, _path_and_class(root)[1], self._parts(root), within))

    def _begins_pass(self, latest: Pass, path: str, parts: list[Part]) -> bool:
        """Say whether a call begins a pass, where no record says so.

        Between two recorded passes, an embedding or an encoder prepares the next, and any other module ends the last.
        """
        if not self._layout.passes:
            return len(latest.forward) > 1 and latest.forward[0].path == path
        return (
            not self._is_in_pass and latest.root is not None and (looks_up_ids(parts) or "encoder" in path.split("."))
        )

    def _note_api_call(self, call: Call) -> None:
        family = family_of(call.operator)
        if family is Family.LOSS and self._latest:
            self._latest.loss = replace(call, values=[])
        if family is not Family.COLLECTIVE:
            return
        is_receiving = "recv" in bare_name(call.operator)
        for value in call.values:
            content = value.content
            if type(content) is Tensor and not (dtype := dtype_of(content)).is_exact:
                self._wires[call.parent] = coarser(dtype, self._wires.get(call.parent, dtype))
                if is_receiving:
                    self._received = coarser(dtype, self._received or dtype)
            elif is_receiving and type(content) is Constant and value.slot in ("input.1", "input.src"):
                self._senders.update({content.value: None} if type(content.value) is int else {})

    def _count(self, *key: object) -> int:
        self._counts[key] += 1
        return self._counts[key] - 1

    def _parts(self, call: Call) -> list[Part]:
        parts = []
        for value in call.values:
            if type(value.content) is Malformed:
                cause = f"the record of {value.name} in {self._dump.path} is malformed: {value.content.reason}"
                raise UserError(cause, value.content.remedy)
            if type(value.content) is Tensor and 0 not in value.content.shape:
                is_weight = value.role is Role.PARAMETER or call.phase is Phase.PARAMETER_GRADIENTS
                tensor, content = self._reduced(value.content, keeps_sketch=is_weight)
                extras = self._extras.get(id(value), (None, None))
                name = _name_of(call, value)
                parts.append(Part(value.slot, name, value.role, tensor, content, self._folder, value.file, *extras))
        return parts

    def _reduced(self, tensor: Tensor, keeps_sketch: bool) -> tuple[Tensor, int]:
        """Return a tensor's description as far as it is needed, and a number that stands for its values."""
        if (key := (id(tensor), keeps_sketch)) not in self._tensors:
            text = repr(tensor._replace(requires_grad=None)).encode()
            kept = tensor if keeps_sketch else tensor._replace(sketch=None, sample=None)
            self._tensors[key] = kept, zlib.crc32(text) << 32 | zlib.adler32(text)
        return self._tensors[key]


def _path_and_class(call: Call) -> tuple[str, str]:
    path, _, class_name = call.operator.partition(".")[2].rpartition(".")
    return path, class_name


def _name_of(call: Call, value: Value) -> str:
    """Return a name that an argument has whether it is passed by position or by keyword."""
    if call.phase is not Phase.FORWARD or value.role is not Role.INPUT:
        return value.slot
    name = argument_of(call, value)
    return ".".join([name, *value.slot.split(".")[2:]]) if name else value.slot

"""Telling from their `layout.json` whether two runs are twins, which are compared rank by rank and call by call."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msprobe.comparison.alignment.renaming import module_path
from msprobe.config.module_names import ModuleNames
from msprobe.core.errors import UserError
from msprobe.dump.model import Call, Phase, Tensor
from msprobe.dump.names import without_wrappers
from msprobe.dump.read.dump_json import read_beginning
from msprobe.dump.read.find_dumps import DumpFile
from msprobe.dump.read.layout_file import RecordedPass, read_layout


class _Input(NamedTuple):
    """The first tensor that a pass is given."""

    shape: tuple[int, ...]
    total: object  # equal for the same token ids in any order
    order: object  # and for the same in the same order
    marks: object  # the same for the pass's other integers and booleans, such as its mask


class _Outline(NamedTuple):
    """What decides one rank's layout."""

    world_size: int
    parameters: dict[str, tuple[int, ...]]
    inputs: list[_Input]
    is_training: bool
    result_shape: tuple[int, ...]  # the first pass's first with three axes


def are_laid_out_differently(target: Sequence[DumpFile], bench: Sequence[DumpFile], names: ModuleNames) -> bool:
    """Say so of one step's dumps. Those without `layout.json` are twins unless both ranks and shapes differ."""
    own, other = _outlines(target), _outlines(bench)
    has_other_ranks = {file.rank or 0 for file in target} != {file.rank or 0 for file in bench}
    if not (own and other):
        return has_other_ranks and _has_other_modules(target[0], bench[0], by_shapes_alone=True)
    first, second = next(iter(own.values())), next(iter(other.values()))
    pairs = [(own[rank], other[rank]) for rank in sorted(own.keys() & other.keys())]
    if (first.world_size != second.world_size and has_other_ranks) or _has_other_names(first, second, names):
        return True
    if any(_has_other_batches(*pair) for pair in pairs):
        return True
    if _fused_modules(first, names) != _fused_modules(second, names) and not _has_api_calls(target[0]):
        return True  # API calls would show where a fused projection and its parts meet again
    if max(first.world_size, second.world_size) == 1:
        return False
    if any(_has_other_shares(*pair) or _begins_with_other_ids(*pair) for pair in pairs):
        return True
    is_alike = target[0].rank == bench[0].rank and first.world_size == second.world_size
    return is_alike and _has_other_modules(target[0], bench[0], by_shapes_alone=False)


def decodes_step_by_step(steps: Sequence[Sequence[DumpFile]]) -> bool:
    """Say whether a side is a server that begins a step for each pass: its first steps have inputs of other shapes."""
    outlines = [outline for files in steps[:4] for outline in _outlines(files[:1]).values()]
    is_inference = len(outlines) > 1 and not any(each.is_training or len(each.inputs) != 1 for each in outlines)
    return is_inference and len({each.inputs[0].shape for each in outlines}) > 1


def _outlines(files: Sequence[DumpFile]) -> dict[int, _Outline]:
    outlines = {}
    for file in files:
        with suppress(UserError):  # twins do without the file, and the others report it when they read it
            layout = read_layout(file.path)
            if layout.passes or layout.parameter_shapes or layout.world_size:
                parameters = {without_wrappers(name): shape for name, shape in layout.parameter_shapes.items()}
                leaves = [leaf for each in layout.passes for leaf in _leaves(each.record.get("output"))]
                shape = next((tuple(leaf["shape"]) for leaf in leaves if len(leaf["shape"]) == 3), ())
                is_training = any(leaf.get("requires_grad") for leaf in leaves)
                inputs = list(map(_first_input, layout.passes))
                outlines[file.rank or 0] = _Outline(layout.world_size or 1, parameters, inputs, is_training, shape)
    return outlines


def _begins_with_other_ids(target: _Outline, bench: _Outline) -> bool:
    """Another rank may have them: context and data parallelism can deal out one batch in many ways."""
    return bool(target.inputs and bench.inputs) and target.inputs[0].order != bench.inputs[0].order


def _has_other_shares(target: _Outline, bench: _Outline) -> bool:
    """Say whether two ranks hold other parts of a model: other layers, or other shapes for many parameters."""
    shared = target.parameters.keys() & bench.parameters.keys()
    other_shapes = sum(target.parameters[name] != bench.parameters[name] for name in shared)
    layers = [{tuple(filter(str.isdecimal, name.split("."))) for name in each.parameters} for each in (target, bench)]
    return bool(target.parameters and bench.parameters) and (other_shapes > len(shared) / 8 or layers[0] != layers[1])


def _has_other_modules(target: DumpFile, bench: DumpFile, by_shapes_alone: bool) -> bool:
    """Say whether the first calls of two ranks differ in their modules' shapes, or only one has DTensors."""
    sides = [read_beginning(file.path) for file in (target, bench)]
    own, other = (_module_shapes(calls) for calls, _ in sides)
    shared = own.keys() & other.keys()
    if sum(own[operator] != other[operator] for operator in shared) > len(shared) / 8:
        return True
    have_dtensors = {any("DTensor" in kind for kind in kinds) for _, kinds in sides}
    return not by_shapes_alone and len(have_dtensors) > 1


def _module_shapes(calls: list[Call]) -> dict[str, list[tuple[int, ...]]]:
    """Return the shapes of each module's parameters and first result."""
    return {
        without_wrappers(module_path(call.operator) or ""): [
            value.content.shape
            for value in call.values
            if type(value.content) is Tensor and (value.slot == "output.0" or value.slot.startswith("parameters."))
        ]
        for call in calls[::-1]
        if call.is_module and call.phase is Phase.FORWARD
    }


def _has_other_names(target: _Outline, bench: _Outline, names: ModuleNames) -> bool:
    """Say whether most parameters pair only through the table of names."""
    own, other = ({names.usual_path(name) for name in outline.parameters} for outline in (target, bench))
    return len(own & other) > 2 * len(target.parameters.keys() & bench.parameters.keys()) and any(
        names.names.get(part) for outline in (target, bench) for name in outline.parameters for part in name.split(".")
    )


def _fused_modules(outline: _Outline, names: ModuleNames) -> set[str]:
    return {name for path in outline.parameters for name in names.usual_path(path).split(".") if name in names.fused}


def _has_api_calls(file: DumpFile) -> bool:
    return not all(call.is_module for call in read_beginning(file.path)[0])


def _has_other_batches(target: _Outline, bench: _Outline) -> bool:
    """One side may have more passes than its twin, if it generates more tokens or the other stops early."""
    shapes = target.result_shape, bench.result_shape
    if shapes[0] != shapes[1] and shapes[0][::2] == shapes[1][::2]:  # a side keeps the scores of its last tokens only
        return True
    for own, other in zip(target.inputs, bench.inputs, strict=False):
        if own.shape != other.shape:
            return True
        if own.order != other.order:  # padded on the other side, or else a generation that has forked
            return own.total == other.total and own.marks != other.marks and own.shape[-1] > 1
    return False


def _first_input(recorded: RecordedPass) -> _Input:
    record = recorded.record
    keywords = record.get("input_kwargs")
    ids = keywords.get("input_ids") if isinstance(keywords, dict) else None
    leaves = [leaf for leaf in _leaves([ids, record.get("input_args"), keywords]) if leaf["shape"]] or [{"shape": ()}]
    first, shape = leaves[0], tuple(leaves[0]["shape"])
    if "int" not in str(first.get("dtype")):
        return _Input(shape, None, None, None)
    marks = [leaf.get("sketch") for leaf in leaves if leaf is not first and "float" not in str(leaf["dtype"])]
    return _Input(shape, first.get("Mean"), first.get("sketch"), marks)


def _leaves(node: Any) -> list[dict[str, Any]]:
    if isinstance(node, dict) and isinstance(node.get("shape"), list) and "dtype" in node:
        return [node]
    children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return [leaf for child in children for leaf in _leaves(child)]

"""The bench's name for each operator of the target, by the user's API, cell and layer mappings."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msprobe.config.mappings import Matching
from msprobe.dump.model import OPTIMIZER_PREFIX, Call

_ROOT_CLASSES = ("TopLayer", "Cell")


class MappingEntry(NamedTuple):
    keyword: str  # the mapping that it is in, such as `api_mapping`
    key: str


# The entries whose left side the target has, and whether the bench has their right side.
Usage = dict[MappingEntry, bool]


def module_path(operator: str) -> str | None:
    """Return a module's path without its class, which differs where one side uses its own version of a layer."""
    kind, _, rest = operator.partition(".")
    return rest.rpartition(".")[0] if kind in ("Module", "Cell") else None


def find_renamings(target: list[Call], bench: list[Call], matching: Matching, usage: Usage) -> dict[str, str]:
    """Map the target's operators to those that the bench has, and note in `usage` which entries were used."""
    if not (matching.apis or matching.cells or matching.layers):
        return {}
    operators, bench_operators = ({call.operator for call in calls} for calls in (target, bench))
    modules = {
        operator.partition(".")[2]: operator for operator in bench_operators if module_path(operator) is not None
    }
    by_path = {module_path(operator): operator for operator in sorted(modules.values())}
    classes = {path: name.rpartition(".")[2] for name in operators if (path := module_path(name)) is not None}

    def candidates(operator: str) -> Iterator[tuple[str | None, list[MappingEntry]]]:
        if rule := matching.apis.get(operator):
            yield rule.bench if rule.bench in bench_operators else None, [MappingEntry("api_mapping", operator)]
        if (path := module_path(operator)) is not None:
            name, entries = _by_cell_mapping(operator.partition(".")[2], matching.cells)
            yield modules.get(name) or by_path.get(name.rpartition(".")[0]), entries
            path, entries = _by_layer_mapping(path, classes, matching.layers)
            yield by_path.get(path), entries

    renamings: dict[str, str] = {}
    for operator in operators:
        for partner, entries in candidates(operator):
            usage.update({entry: usage.get(entry, False) or partner is not None for entry in entries})
            if partner and (entries or (matching.layers and module_path(partner) != module_path(operator))):
                renamings.setdefault(operator, partner)
    for call in target:
        if call.is_for_optimizer and (partner := renamings.get(f"Module.{call.operator.partition('.')[2]}")):
            renamings[call.operator] = OPTIMIZER_PREFIX + partner.partition(".")[2]
    return renamings


def describe_unused(matching: Matching, usage: Usage) -> Iterator[str]:
    """Yield a sentence for each mapping, and each side, that has entries which match nothing."""
    keys = {
        "api_mapping": list(matching.apis),
        "cell_mapping": list(matching.cells),
        "data_mapping": list(matching.rows),
        "map_dict": list(matching.files),
        "layer_mapping": [f"{owner}: {key}" for owner, attributes in matching.layers.items() for key in attributes],
    }
    for keyword, source in matching.sources.items():
        for state, why in ((None, "the target has no such name"), (False, "the bench lacks the name that it maps to")):
            if unused := [key for key in keys[keyword] if usage.get(MappingEntry(keyword, key)) is state]:
                count = f"{len(unused):,} entries, " if len(unused) > 3 else ""  # a terminal shortens a long line
                listed = ", ".join(f'"{key}"' for key in unused)
                yield f"{source}: nothing matches {count}{listed}: {why}"


def _by_cell_mapping(name: str, cells: Mapping[str, str]) -> tuple[str, list[MappingEntry]]:
    if name in cells:
        return cells[name], [MappingEntry("cell_mapping", name)]
    entries = []
    for key, replacement in cells.items():
        if key in name:
            name = name.replace(key, replacement, 1)
            entries.append(MappingEntry("cell_mapping", key))
    return name, entries


def _by_layer_mapping(
    path: str, classes: Mapping[str, str], layers: Mapping[str, Mapping[str, str]]
) -> tuple[str, list[MappingEntry]]:
    """Translate a module's path from the root down, each attribute by the class that owns it.

    A list of layers is never called, so its class is not known.
    """
    fields = path.split(".")
    translated: list[str] = []
    entries = []
    start = 0
    while layers and start < len(fields):
        above = ".".join(fields[:start])
        owners = [classes.get(above, ""), *(() if start else _ROOT_CLASSES)]
        keys = ((end, ".".join(fields[start:end])) for end in range(len(fields), start, -1))  # the longest first
        hit = next(((end, key, owner) for end, key in keys for owner in owners if key in layers.get(owner, ())), None)
        if hit:
            start, key, owner = hit
            translated.append(layers[owner][key])
            entries.append(MappingEntry("layer_mapping", f"{owner}: {key}"))
        else:
            translated.append(_stage_number(fields, start, classes))
            start += 1
    return ".".join(filter(None, translated)), entries


def _stage_number(fields: list[str], index: int, classes: Mapping[str, str]) -> str:
    """Return a field of a path, with a layer's number counted from the start of its pipeline stage.

    ParallelTransformer numbers its layers through the whole pipeline, and Megatron each stage's from 0.
    """
    is_layer = index and fields[index - 1] == "layers" and fields[index].isdecimal()
    if not is_layer or classes.get(".".join(fields[: index - 1])) != "ParallelTransformer":
        return fields[index]
    prefix = ".".join(fields[:index]) + "."
    numbers = (path.removeprefix(prefix).partition(".")[0] for path in classes if path.startswith(prefix))
    return str(int(fields[index]) - min(int(number) for number in numbers if number.isdecimal()))

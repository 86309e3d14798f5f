"""mindstudio-probe's four kinds of mapping file, checked and typed. The target is always on the left."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msprobe.config.module_names import BUILT_IN, ModuleNames, load_module_names
from msprobe.config.spelling import require_known_keys
from msprobe.core.errors import UserError
from msprobe.core.files.reading import PathLike, user_path

MappingSource = PathLike | Mapping[str, Any] | list[Any] | bool | None  # a file, its content, or a bare flag

_EXAMPLES = {
    "api_mapping": "- {ms_api: Functional.tanh, pt_api: Torch.tanh}",
    "cell_mapping": "block.up.Dense: mlp.fc.Linear",
    "data_mapping": "Module.a.Linear.forward.0.output.0: Module.b.Linear.forward.0.output.0",
    "layer_mapping": "TopLayer: {block: mlp}",
    "map_dict": '"dense_out": "linear_out"',
}
# What follows `ms_` or `pt_` in a key, and the first word of the slots that it lists. Manuals give both plurals.
_SECTIONS = {
    "args": "input",
    "output": "output",
    "outputs": "output",
    "parameters": "parameters",
    "parameters_grad": "parameters_grad",
}
_API_KEYS = [f"{side}_{word}" for word in ("api", *_SECTIONS) for side in ("ms", "pt")]


class ApiRule(NamedTuple):
    bench: str
    slots: Mapping[str, Mapping[str, str]]  # for each section that the rule lists: the target's index to the bench's


@dataclass(frozen=True, slots=True)
class Matching:
    """What the user says about which calls belong together."""

    fuzzy: bool = False
    apis: Mapping[str, ApiRule] = field(default_factory=dict)
    cells: Mapping[str, str] = field(default_factory=dict)  # `PATH.Class`, or a part of it
    rows: Mapping[str, str | None] = field(default_factory=dict)  # None for a row that is to stay unpaired
    layers: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by the target's class: its attributes
    files: Mapping[str, str] = field(default_factory=dict)  # loose files, by their names without the suffix
    stamped: bool = False  # the last two `_` fields of those names differ from run to run
    sources: Mapping[str, str] = field(default_factory=dict)  # by keyword: the file, for messages
    module_names: ModuleNames = BUILT_IN


def load_matching(
    fuzzy_match: bool = False,
    api_mapping: MappingSource = None,
    cell_mapping: MappingSource = None,
    data_mapping: MappingSource = None,
    layer_mapping: MappingSource = None,
    common: bool = False,
    map_dict: Mapping[str, str] | None = None,
    module_names: PathLike | Mapping[str, Any] | None = None,
) -> Matching:
    """Read and check the mappings. `True` asks mindstudio-probe for its built-in renaming, which is always on here."""
    contents = (
        _MappingFile("api_mapping", api_mapping),
        _MappingFile("cell_mapping", cell_mapping),
        _MappingFile("data_mapping", data_mapping),
        _MappingFile("layer_mapping", layer_mapping),
        _MappingFile("map_dict", map_dict),
    )
    apis, cells, rows, layers, files = contents
    sources = {file.keyword: file.source for file in contents if file.content}
    mappings = _apis(apis), _cells(cells), _rows(rows), _layers(layers), _names(files)
    return Matching(bool(fuzzy_match), *mappings, common, sources, load_module_names(module_names))


class _MappingFile:
    """The content of one mapping, with checks whose errors name the file and the key."""

    def __init__(self, keyword: str, given: MappingSource) -> None:
        self.keyword = self.source = keyword
        self.content: object = None if isinstance(given, bool) else given
        if isinstance(given, str | os.PathLike):
            from msprobe.config.yaml_file import load_yaml

            self.source, self.content = os.fspath(given), load_yaml(user_path(given), as_text=True)

    def fault(self, cause: str, remedy: str | None = None) -> UserError:
        return UserError(f"{self.source}: {cause}", remedy or f"write lines such as `{_EXAMPLES[self.keyword]}`")

    def items(self, content: object, what: str) -> Iterator[tuple[str, Any]]:
        if not isinstance(content, Mapping | None):
            raise self.fault(f"{what} is {_describe(content)}, not a mapping of names")
        for key, value in (content or {}).items():
            yield self.name(key, f"a key in {what}"), value

    def name(self, value: object, what: str) -> str:
        if type(value) not in (str, int) or not str(value).strip():
            raise self.fault(f"{what} is {_describe(value)}, not a name")
        return str(value).strip()


def _describe(value: object) -> str:
    if isinstance(value, list | Mapping):
        return "a list" if isinstance(value, list) else "a mapping"
    return "empty" if value is None else f"{value!r:.80}"


def _names(file: _MappingFile) -> dict[str, str]:
    return {key: file.name(value, f'the value of "{key}"') for key, value in file.items(file.content, "the mapping")}


def _cells(file: _MappingFile) -> dict[str, str]:
    def path(name: str) -> str:
        return name.partition(".")[2] if name.startswith(("Cell.", "Module.")) else name

    return {path(key): path(value) for key, value in _names(file).items()}


def _rows(file: _MappingFile) -> dict[str, str | None]:
    """Parse a data mapping. Those that mindstudio-probe generates have `N/A` for a row without a partner."""
    return {
        key: None if value in (None, "N/A", "null", "~") else file.name(value, f'the value of "{key}"')
        for key, value in file.items(file.content, "the data mapping")
    }


def _layers(file: _MappingFile) -> dict[str, dict[str, str]]:
    return {
        owner: {
            key: file.name(value, f'the value of "{key}" under "{owner}"').partition("(")[0].strip()
            for key, value in file.items(attributes, f'the value of "{owner}"')
        }
        for owner, attributes in file.items(file.content, "the layer mapping")
    }


def _apis(file: _MappingFile) -> dict[str, ApiRule]:
    if not isinstance(file.content, list | None):
        raise file.fault(f"the API mapping is {_describe(file.content)}, not a list of entries")
    rules: dict[str, ApiRule] = {}
    for number, content in enumerate(file.content or (), 1):
        entry = dict(file.items(content, f"entry {number}"))
        require_known_keys(entry, _API_KEYS, f"{file.source}: entry {number}")
        target, bench = (file.name(entry.get(key), f'"{key}" of entry {number}') for key in ("ms_api", "pt_api"))
        slots = {
            section: pairs
            for word, section in _SECTIONS.items()
            if (pairs := _index_pairs(file, entry, word, f"entry {number} ({target})"))
        }
        if rules.setdefault(target, ApiRule(bench, slots)) != (bench, slots):
            raise file.fault(f'entry {number} maps "{target}" a second time', remedy="remove one of the entries")
    return rules


def _index_pairs(file: _MappingFile, entry: Mapping[str, Any], word: str, where: str) -> dict[str, str]:
    sides = []
    for key in (f"ms_{word}", f"pt_{word}"):
        indices = entry.get(key)
        if not isinstance(indices, list | None):
            raise file.fault(f'"{key}" of {where} is {_describe(indices)}', remedy="make it a list, such as [0, 1]")
        names = [file.name(index, f'an item in "{key}" of {where}') for index in indices or ()]
        if len(set(names)) < len(names):
            raise file.fault(f'"{key}" of {where} lists an index twice', remedy="list each once")
        sides.append(names)
    target, bench = sides
    if len(target) != len(bench):
        raise file.fault(
            f'in {where}, "ms_{word}" lists {len(target)} and "pt_{word}" lists {len(bench)}',
            remedy="make both lists equally long: they pair by position",
        )
    return dict(zip(target, bench, strict=True))

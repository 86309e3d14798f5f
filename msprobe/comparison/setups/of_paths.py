"""Comparing the set-ups at two paths, each of which may be any kind of file or recording that has one."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.setups.differences import SettingDifference, find_differences
from msprobe.comparison.setups.of_dumps import setup_beside, shared_keys
from msprobe.config.config_json.validation import check_config_file
from msprobe.config.setups.files import is_json, read_setup_file, read_tree
from msprobe.config.setups.model import Section, Setup, flatten
from msprobe.config.setups.pack import Pack
from msprobe.config.setups.recorded import load_description, setup_of
from msprobe.core.credentials import MASK, mask_settings
from msprobe.core.errors import UserError
from msprobe.core.files.names import SETUP_FILE
from msprobe.core.files.reading import require_existing
from msprobe.core.text import first_few, natural_order
from msprobe.dump.model import Format
from msprobe.dump.read.dump_json import read_settings
from msprobe.dump.read.find_dumps import DUMP_FILES, find_dumps

_ONE_KIND = "name two files of one kind, such as two launch scripts, two of msprobe's configs or two dumps"


class SetupComparison(NamedTuple):
    differences: list[SettingDifference]  # those that can matter
    notes: list[str]  # on what was not compared, or does not count


class _Side(NamedTuple):
    path: Path
    ranks: dict[int, Setup]
    recorder: dict[str, object]  # the header of a dump, without its environment


def compare_paths(target: Path, bench: Path) -> SetupComparison:
    """Compare two set-ups. Recordings are compared rank by rank, at the first step of each."""
    sides = _read_side(target), _read_side(bench)
    pairs = [(setup, sides[1].ranks[rank]) for rank, setup in sides[0].ranks.items() if rank in sides[1].ranks]
    pairs = pairs or [(next(iter(sides[0].ranks.values())), next(iter(sides[1].ranks.values())))]
    if sides[0].recorder and sides[1].recorder:
        for setup, settings in zip(pairs[0], shared_keys(sides[0].recorder, sides[1].recorder), strict=True):
            setup[Section.RECORDER] = flatten(settings)
    if not pairs[0][0].keys() & pairs[0][1].keys():
        raise UserError(f"{target} and {bench} hold no settings of the same kind", _ONE_KIND)
    found = {str(each): each for pair in pairs for each in find_differences(*pair)}.values()
    notes = [
        note
        for side, own, other in zip(sides, pairs[0], pairs[0][::-1], strict=True)
        for note in _gaps(side, own, other)
    ]
    notes += _describe_left_out(found, pairs[0])
    return SetupComparison([each for each in found if each.can_matter], notes)


def _describe_left_out(found: Collection[SettingDifference], setups: tuple[Setup, Setup]) -> list[str]:
    notes = []
    masked = {name: None for setup in setups for each in setup.values() for name in each if each[name] == MASK}
    if folders := [str(each) for each in found if each.is_bare_folder]:
        notes.append(f"these follow no flag, and were taken for output folders: {first_few(folders, 3, '; ')}")
    left_out = (each.name for each in found if not (each.can_matter or each.is_bare_folder))
    if harmless := {name: None for name in left_out if name not in masked}:
        notes.append(f"these differ, and change no number: {first_few(list(harmless), 12)}")
    if masked:
        notes.append(f"these look like credentials, and were not compared: {first_few(list(masked), 12)}")
    return notes


def _gaps(side: _Side, own: Setup, other: Setup) -> list[str]:
    if side.recorder and Section.SWITCHES not in own:
        return [f"{side.path} does not record its environment, so little can be compared"]
    absent = [section.value for section in other if section not in own and other[section]]
    return [f"not compared, as {side.path} does not have them: {', '.join(absent)}"] if absent else []


def _read_side(path: Path) -> _Side:
    require_existing(path)
    if descriptions := _monitored_setups(path):
        return _Side(path, {rank: setup_of(load_description(file)) for rank, file in descriptions.items()}, {})
    if path.is_dir() or path.name in DUMP_FILES:
        return _read_dump(path)
    if path.suffix.lower() == ".zip":
        return _Side(path, {0: Pack.read(path).setup()}, {})
    if is_json(path) and "dump_path" in read_tree(path):
        config = check_config_file(path).require(str(path)).effective()
        return _Side(path, {0: {Section.RECORDER: flatten(mask_settings(config))}}, {})
    return _Side(path, {0: read_setup_file(path)}, {})


def _monitored_setups(path: Path) -> dict[int, Path]:
    """Return each rank's `setup.json`, if the path is a monitored run, one of its ranks, or that file itself."""
    if path.name == SETUP_FILE:
        return {0: path}
    files = sorted([*path.glob(SETUP_FILE), *path.glob(f"rank[0-9]*/{SETUP_FILE}")], key=natural_order)
    is_dump = any(os.path.exists(file.with_name(name)) for file in files for name in DUMP_FILES)
    numbers = [file.parent.name.removeprefix("rank") for file in files]
    return {} if is_dump else {int(n) if n.isdecimal() else 0: file for n, file in zip(numbers, files, strict=True)}


def _read_dump(path: Path) -> _Side:
    side = _Side(path, {}, {})
    for file in find_dumps(path).files:
        if file.format is not Format.RECORDS:
            raise UserError(f"{path} holds {file.format.value}, without settings", remedy="name a recorded dump")
        if (file.rank or 0) not in side.ranks:
            header = read_settings(file.path)
            side.ranks[file.rank or 0] = setup_beside(file.path, header.pop("environment", None))
            side.recorder.update(mask_settings(header))
    return side

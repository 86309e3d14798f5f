"""Writing a pack: the listed variables and packages, the settings in a user's files, and what a training adds."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from msprobe.capture.environment import cann_version, listed_variables
from msprobe.comparison.setups.values import are_equal
from msprobe.config.setups import pack
from msprobe.config.setups.files import read_setup_file
from msprobe.config.setups.model import SETUP_VERSION, Section, Settings, Setup
from msprobe.config_check.fixed_names import move_aside, write_keeping_earlier
from msprobe.core.errors import UserError
from msprobe.core.files.output import writing_into

Members = Mapping[str, object]  # text, or else what JSON can store


def require_zip_name(path: Path) -> None:
    if path.suffix != ".zip":
        raise UserError(f"{path} cannot be the name of a pack", remedy="give a name that ends in .zip")


def static_members(files: Sequence[Path]) -> dict[str, object]:
    """Return the members that need no training: the variables, the packages, and the settings in the files."""
    setups = [read_setup_file(file) for file in files]
    exported = {name: value for setup in setups for name, value in setup.get(Section.VARIABLES, {}).items()}
    members = {pack.ENVIRONMENT: listed_variables() | exported, pack.PACKAGES: _package_list()}
    return members | ({pack.STATIC: _merged_arguments(setups)} if setups else {})


def write_pack(path: Path, files: Sequence[Path]) -> None:
    require_zip_name(path)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        _add_members(archive, static_members(files) | {pack.DESCRIPTION: {"version": SETUP_VERSION}})
    write_keeping_earlier(path, content.getvalue())


class SharedPack:
    """A pack that all ranks of a training add to. They take turns by a lock, and need no collective."""

    def __init__(self, path: Path, rank: int) -> None:
        self._path = path
        own_mark = f"msprobe/ranks/{rank}"
        with self._locked():
            marks = self._marks()
            # Whichever rank comes first finds an earlier run's pack: one that it is in already, or that has no ranks.
            if own_mark in marks or not marks:
                move_aside(path)
            self._append({own_mark: ""})

    def add(self, members: Members) -> None:
        with self._locked():
            self._append(members)

    def _marks(self) -> list[str]:
        if not zipfile.is_zipfile(self._path):
            return []
        with zipfile.ZipFile(self._path) as archive:
            return [name for name in archive.namelist() if name.startswith("msprobe/ranks/")]

    def _append(self, members: Members) -> None:
        with zipfile.ZipFile(self._path, "a", zipfile.ZIP_DEFLATED) as archive:
            _add_members(archive, members)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        import fcntl  # Windows has none, and can still make a pack with -d

        with writing_into(self._path.parent), self._path.with_name(f".{self._path.name}.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _add_members(archive: zipfile.ZipFile, members: Members) -> None:
    for name, content in members.items():
        archive.writestr(name, content if isinstance(content, str) else json.dumps(content, indent=4))


def _package_list() -> str:
    """List the installed packages that are on the fixed list. Of two with one name, Python imports the first."""
    versions = cann_version()
    for distribution in metadata.distributions():
        fields = distribution.metadata
        if pack.package_name(name := fields["Name"] or ""):
            versions.setdefault(name, fields["Version"])
    return "".join(f"{name}={version}\n" for name, version in versions.items())


def _merged_arguments(setups: Sequence[Setup]) -> Settings:
    values: dict[str, list[Any]] = {}
    for name, value in (item for setup in setups for item in setup[Section.ARGUMENTS].items()):
        known = values.setdefault(name.removeprefix("--"), [])
        if not any(are_equal(value, other) for other in known):
            known.append(value)
    return {
        name: each[0] if len(each) == 1 else {"description": "duplicate_value", "values": each}
        for name, each in values.items()
    }

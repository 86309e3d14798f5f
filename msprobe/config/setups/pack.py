"""Reading the zip file that `config_check` packs, whether msprobe or mindstudio-probe wrote it. Nothing is unpacked."""

import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msprobe.config.setups.fixed_lists import VARIABLES, VERSIONED
from msprobe.config.setups.model import Section, Settings, Setup, flatten
from msprobe.config.setups.plain_data import plain_data
from msprobe.config.setups.recorded import checked_description, setup_of
from msprobe.core.credentials import mask_settings
from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, regular_file_size

ENVIRONMENT, PACKAGES = "env", "pip"
STATIC, DYNAMIC = (f"hyperparameters/hyperparameters_{kind}.json" for kind in ("static", "dynamic"))
DESCRIPTION = "msprobe/setup.json"  # only in msprobe's packs, and it holds their version
_MAX_MEMBER_BYTES = 64 << 20
_PACK_AGAIN = "copy it again, or make it again with msprobe config_check -d"


def package_name(distribution: str) -> str | None:
    """Return the name under which a distribution is on the fixed list, such as `megatron.core`, or None."""
    plain = re.sub(r"[-.]", "_", distribution.lower())
    return next((name for name in VERSIONED if name.replace(".", "_") == plain), None)


@dataclass(frozen=True)
class Pack:
    """A pack's members. Those of mindstudio-probe hold every variable, so read settings through the methods."""

    path: Path
    members: dict[str, bytes]

    @classmethod
    def read(cls, path: Path) -> "Pack":
        with reading_from(path):
            regular_file_size(path)
            try:
                with zipfile.ZipFile(path) as archive:
                    members = dict(_members_of(archive, path))
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
                raise UserError(f"{path} is no zip file, or is damaged: {error}", _PACK_AGAIN) from None
        if ENVIRONMENT not in members:
            raise UserError(f'{path} is no pack of config_check: it has no member "{ENVIRONMENT}"', _PACK_AGAIN)
        return cls(path, members)

    def load(self, member: str) -> dict[str, Any]:
        """Return the JSON object in a member, unmasked. It is empty if there is no such member."""
        try:
            content = plain_data(json.loads(self.members.get(member, b"{}")))
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise self.damaged(member)
        return content

    def damaged(self, member: str) -> UserError:
        return UserError(f"{self.path}: the member {member} is damaged", _PACK_AGAIN)

    def variables(self) -> Settings:
        return mask_settings({name: value for name, value in self.load(ENVIRONMENT).items() if name in VARIABLES})

    def packages(self) -> Settings:
        lines = [line.partition("=") for line in self.members.get(PACKAGES, b"").decode(errors="replace").splitlines()]
        return mask_settings({name: version for given, _, version in lines if (name := package_name(given))})

    def arguments(self, member: str) -> Settings:
        """Return the settings in `STATIC` or `DYNAMIC`. One that two files gave differently has a list of values."""
        settings = self.load(member)
        for name, value in settings.items():
            if isinstance(value, dict) and value.get("description") == "duplicate_value":
                settings[name] = value.get("values")
        return flatten(mask_settings(settings))

    def recorded_setup(self) -> Setup:
        """Return what msprobe's `ConfigChecker` found in the training process, beyond mindstudio-probe's members."""
        if DESCRIPTION not in self.members:
            return {}
        setup = setup_of(checked_description(self.load(DESCRIPTION), f"{self.path}: {DESCRIPTION}"))
        return {section: setup[section] for section in setup if section not in (Section.VARIABLES, Section.PACKAGES)}

    def setup(self) -> Setup:
        setup = self.recorded_setup() | {Section.VARIABLES: self.variables(), Section.PACKAGES: self.packages()}
        if arguments := self.arguments(STATIC) | self.arguments(DYNAMIC):
            setup[Section.ARGUMENTS] = setup.get(Section.ARGUMENTS, {}) | arguments
        return setup


def _members_of(archive: zipfile.ZipFile, path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the members in order, so that of two with one name the later counts."""
    total = 0
    for member in archive.infolist():
        total += member.file_size
        if member.file_size > _MAX_MEMBER_BYTES or total > 32 * _MAX_MEMBER_BYTES:
            raise UserError(f"{path} is too large for a pack of config_check", "check that this is the file you meant")
        yield member.filename, archive.read(member)

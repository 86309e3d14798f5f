"""Dumps of the task `structure`, whose `dump.json` is empty, and whose calls are listed in `construct.json`."""

from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.dump.model import Call, Dump
from msprobe.dump.names import parse_call_name
from msprobe.dump.read.dump_json import attach_parents, attach_stacks, read_dump, read_optional_json, read_settings


def is_structure_dump(path: Path) -> bool:
    try:
        return read_settings(path).get("task") == "structure"
    except UserError:  # whoever reads its calls will say so
        return False


def read_call_tree(path: Path) -> Dump:
    """Read a dump of any task, and give each call its stack and the module around it."""
    dump = read_dump(path)
    if not dump.calls and is_structure_dump(path):
        names = read_optional_json(dump, path.with_name("construct.json"))
        dump.calls = [Call(name, *parse_call_name(name), []) for name in names]
    attach_stacks(dump)
    attach_parents(dump)
    return dump

"""`msprobe config`."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msprobe.cli import console
from msprobe.cli.status import ExitStatus
from msprobe.config.any_file import check_file
from msprobe.config.config_json.schema import Config
from msprobe.config.config_json.starter import EVERYDAY_KEYS, as_json, starter_config
from msprobe.config.config_json.validation import check_config_file, describe_remark
from msprobe.config.remarks import Severity
from msprobe.core.errors import UserError
from msprobe.core.files.output import explaining_write_errors, replacing
from msprobe.core.files.reading import user_path
from msprobe.core.settings import compare_settings
from msprobe.core.text import counted, printable
from msprobe.dump.model import Format
from msprobe.dump.read.dump_json import read_settings
from msprobe.dump.read.find_dumps import DUMP_FILES, find_dumps

_ACTIONS = """actions:
  validate FILE...  check config.json, input.json, mapping and policy files; exit with 2 if one is at fault
  init [FILE]       print a config for --task, or write it into a new file
  show FILE         print the settings that are in force, defaults included
  schema            print a JSON Schema of config.json, for editors
  diff A B          list the settings in which two configs or two dumps differ; exit with 1 if there are any"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _ACTIONS, argparse.RawDescriptionHelpFormatter
    parser.add_argument("action", choices=_HANDLERS, metavar="ACTION", help="see below")
    parser.add_argument("files", nargs="*", metavar="FILE")
    parser.add_argument("--task", choices=EVERYDAY_KEYS, metavar="T", help=f"for init: {', '.join(EVERYDAY_KEYS)}")


def run(arguments: argparse.Namespace) -> ExitStatus:
    handler, fewest, most, usage = _HANDLERS[arguments.action]
    if not fewest <= len(arguments.files) <= most or (arguments.task and arguments.action != "init"):
        raise UserError(f"wrong arguments for config {arguments.action}", f"msprobe config {arguments.action} {usage}")
    paths = map(user_path, arguments.files)
    return handler(*paths, task=arguments.task) if arguments.task else handler(*paths)


def _validate(*paths: Path) -> ExitStatus:
    status = ExitStatus.OK
    for path in paths:
        kind, remarks = check_file(path)
        errors = sum(remark.severity is Severity.ERROR for remark in remarks)
        outcome = counted(errors, "error") if errors else f"valid, as {kind}"
        console.echo_escaped(f"{path}: {outcome}")
        for remark in remarks:
            cause = f"  {remark.severity.value}: {describe_remark(remark)}"
            console.echo_escaped(cause, f"    try: {remark.remedy}")
        status = ExitStatus.UNUSABLE if errors else status
    return status


def _init(path: Path | None = None, task: str = "statistics") -> ExitStatus:
    text = as_json(starter_config(task))
    if path is not None:
        if os.path.lexists(path):
            raise UserError(f"cannot create {path}: File exists", remedy="name another file")
        with explaining_write_errors(f"cannot create {path}", remedy="name another file"), replacing(path) as file:
            file.write(f"{text}\n".encode())
    console.echo(text if path is None else printable(f"wrote {path}"))
    return ExitStatus.OK


def _show(path: Path) -> ExitStatus:
    console.echo(as_json(_effective_settings(path)))
    return ExitStatus.OK


def _schema() -> ExitStatus:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Config.model_json_schema()}
    console.echo(json.dumps(schema, indent=2))
    return ExitStatus.OK


def _diff(a: Path, b: Path) -> ExitStatus:
    if _is_dump(a) != _is_dump(b):
        dump, other = (a, b) if _is_dump(a) else (b, a)
        reason = "is not a dump" if os.path.exists(other) else "does not exist"
        raise UserError(f"{dump} is a dump, and {other} {reason}", remedy="name two configs, or two dumps")
    found = _dump_differences(a, b) if _is_dump(a) else compare_settings(_effective_settings(a), _effective_settings(b))
    console.echo("\n".join(map(printable, found)) or "no setting differs")
    return ExitStatus.FAILED if found else ExitStatus.OK


def _effective_settings(path: Path) -> dict[str, Any]:
    return check_config_file(path).require(str(path)).effective()


def _is_dump(path: Path) -> bool:
    return path.is_dir() or path.name in DUMP_FILES


def _dump_differences(a: Path, b: Path) -> list[str]:
    """List the settings in which two dumps differ, rank by rank, at the first step of each."""
    ranks_a, ranks_b = _settings_by_rank(a), _settings_by_rank(b)
    for path, side in ((a, ranks_a), (b, ranks_b)):
        if not any("environment" in settings for settings in side.values()):
            console.echo_escaped(f"note: {path} does not record its environment, so little can be compared")
    pairs = [(ranks_a[rank], ranks_b[rank]) for rank in ranks_a if rank in ranks_b]
    found: dict[str, None] = {}
    for pair in pairs or [(next(iter(ranks_a.values())), next(iter(ranks_b.values())))]:
        shared = [key for key in pair[0] if key in pair[1]]
        found |= dict.fromkeys(compare_settings(*({key: side[key] for key in shared} for side in pair)))
    return list(found)


def _settings_by_rank(path: Path) -> dict[int | None, dict[str, Any]]:
    settings: dict[int | None, dict[str, Any]] = {}
    for file in find_dumps(path).files:
        if file.format is not Format.RECORDS:
            raise UserError(f"{path} holds {file.format.value}, without settings", remedy="name a recorded dump")
        if file.rank not in settings:
            settings[file.rank] = read_settings(file.path)
    return settings


# For each action: its function, the fewest and the most files that it takes, and its usage.
_HANDLERS: dict[str, tuple[Callable[..., ExitStatus], int, float, str]] = {
    "validate": (_validate, 1, float("inf"), "FILE..."),
    "init": (_init, 0, 1, "[--task T] [FILE]"),
    "show": (_show, 1, 1, "FILE"),
    "schema": (_schema, 0, 0, ""),
    "diff": (_diff, 2, 2, "A B"),
}

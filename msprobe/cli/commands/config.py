"""`msprobe config`."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path

from msprobe.cli import console
from msprobe.cli.status import ExitStatus
from msprobe.comparison.setups.of_paths import compare_paths
from msprobe.config.any_file import check_file
from msprobe.config.config_json.schema import Config
from msprobe.config.config_json.starter import EVERYDAY_KEYS, as_json, starter_config
from msprobe.config.config_json.validation import check_config_file, describe_remark
from msprobe.config.remarks import Severity
from msprobe.config.setups.model import Section
from msprobe.core.errors import UserError
from msprobe.core.files.output import explaining_write_errors, replacing
from msprobe.core.files.reading import user_path
from msprobe.core.text import counted, printable

_ACTIONS = """actions:
  validate FILE...  check config.json, input.json, mapping and policy files; exit with 2 if one is at fault
  init [FILE]       print a config for --task, or write it into a new file
  show FILE         print the settings that are in force, defaults included
  schema            print a JSON Schema of config.json, for editors
  diff A B          list the settings that differ and can matter; exit with 1 if there are any. A and B are configs,
                    YAML or JSON files, launch scripts, logs, packs, dumps or monitored runs"""
_ENVIRONMENT = (Section.SWITCHES, Section.VARIABLES, Section.PACKAGES)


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
    console.echo(as_json(check_config_file(path).require(str(path)).effective()))
    return ExitStatus.OK


def _schema() -> ExitStatus:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Config.model_json_schema()}
    console.echo(json.dumps(schema, indent=2))
    return ExitStatus.OK


def _diff(a: Path, b: Path) -> ExitStatus:
    differences, notes = compare_paths(a, b)
    lines = [f"environment.{each}" if each.section in _ENVIRONMENT else str(each) for each in differences]
    agreement = "no setting differs in a way that can matter" if notes else "no setting differs"
    console.echo_escaped(*lines, *(f"note: {note}" for note in notes), *([] if lines else [agreement]))
    return ExitStatus.FAILED if differences else ExitStatus.OK


# For each action: its function, the fewest and the most files that it takes, and its usage.
_HANDLERS: dict[str, tuple[Callable[..., ExitStatus], int, float, str]] = {
    "validate": (_validate, 1, float("inf"), "FILE..."),
    "init": (_init, 0, 1, "[--task T] [FILE]"),
    "show": (_show, 1, 1, "FILE"),
    "schema": (_schema, 0, 0, ""),
    "diff": (_diff, 2, 2, "A B"),
}

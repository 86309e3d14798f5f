"""`msprobe profile`."""

import argparse
import os
import shutil
from pathlib import Path

from msprobe.cli import console
from msprobe.cli.options.argument_types import index, positive, tolerance
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing, writing_into
from msprobe.core.files.reading import user_path
from msprobe.profiler.diff import JOINS, diff_profiles
from msprobe.profiler.framework.hwts import read_marks
from msprobe.profiler.framework.sliced_files import HWTS, choose_devices
from msprobe.profiler.framework.task_descriptions import read_description
from msprobe.profiler.report.diff_tables import diff_document, fails_gate
from msprobe.profiler.report.framework_files import framework_files
from msprobe.profiler.report.profile_document import Document, Section, Unit
from msprobe.profiler.report.profile_files import write_files
from msprobe.profiler.report.summary_tables import GROUPINGS, summary_document
from msprobe.report.summary_text import Line

_LISTED = 5
_MIN_NAME_WIDTH, _MAX_NAME_WIDTH = 32, 72  # the files have whole names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 when all was read; 1 when a file is damaged or a gate fails; 2 for unusable input."
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    summary = actions.add_parser("summary", help="show where the time goes")
    summary.add_argument("path", metavar="PATH", help="a profiler's file or folder, or a folder of several ranks'")
    summary.add_argument("--by", choices=GROUPINGS, default="type", help="what to add up by (default: type)")
    _add_report_arguments(summary)
    summary.set_defaults(run=_run_summary)

    diff = actions.add_parser("diff", help="rank operators by the time that the target loses")
    diff.add_argument("target", metavar="TARGET", help="the profile under test")
    diff.add_argument("bench", metavar="BENCH", help="the reference")
    diff.add_argument("--by", choices=JOINS, help="what to join on (default: the first that both sides allow)")
    for side in ("target", "bench"):
        diff.add_argument(f"--{side}-steps", type=positive, metavar="N", help=f"the steps that the {side} covers")
    diff.add_argument("--fail-on-slowdown", type=_percent, metavar="PERCENT", help="exit with 1 beyond this")
    _add_report_arguments(diff)
    diff.set_defaults(run=_run_diff)

    framework = actions.add_parser("framework", help="turn the Framework.* files of MindSpore 0.5 to 1.1 into CSV")
    framework.add_argument("job", metavar="JOB_DIR")
    framework.add_argument("--device", type=index, metavar="N", help="default: all")
    framework.add_argument("--type-codes", choices=("early", "late"), help="the vm dtype table; default: by the codes")
    framework.add_argument("-o", "--output_path", default="output", metavar="OUT", help="default: ./output")
    framework.set_defaults(run=_run_framework)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_arguments(parser)
    arguments = parser.parse_args(words or ["--help"])
    return int(arguments.run(arguments))


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--top", type=positive, default=15, metavar="N", help="rows of each table to print (default: 15)")
    add("--jobs", type=positive, metavar="N", help="worker processes (default: one for each usable CPU)")
    add("-o", "--output_path", metavar="OUT", help="also write Excel, CSV, JSON and HTML there")


def _percent(text: str) -> float:
    return tolerance(text.removesuffix("%"))


def _run_summary(arguments: argparse.Namespace) -> ExitStatus:
    from msprobe.profiler.readers.find_profiles import find_sources
    from msprobe.profiler.readers.read_profiles import read_profiles

    path = user_path(arguments.path)
    profiles = read_profiles(path, find_sources(path), arguments.by == "operator", arguments.jobs)
    if arguments.by == "operator" and not any(work.launched_by for profile in profiles for _, work in profile.tallies):
        raise UserError("only traces with the host's operators say which launched a task", "use --by type or family")
    return _show_and_write(summary_document(profiles, arguments.by, arguments.output_path is not None), arguments)


def _run_diff(arguments: argparse.Namespace) -> ExitStatus:
    from msprobe.profiler.readers.find_profiles import find_sources
    from msprobe.profiler.readers.read_profiles import read_profiles

    paths = user_path(arguments.target), user_path(arguments.bench)
    sources = list(map(find_sources, paths))
    has_traces = arguments.by in (None, "operator") and all(source.trace for side in sources for source in side)
    target, bench = (
        read_profiles(path, side, has_traces, arguments.jobs) for path, side in zip(paths, sources, strict=True)
    )
    diff = diff_profiles(target, bench, arguments.by, (arguments.target_steps, arguments.bench_steps))
    status = _show_and_write(diff_document(diff, paths, [*target, *bench], arguments.fail_on_slowdown), arguments)
    return ExitStatus.FAILED if fails_gate(diff, arguments.fail_on_slowdown) else status


def _run_framework(arguments: argparse.Namespace) -> ExitStatus:
    texts: dict[Path, str] = {}
    output, problems = user_path(arguments.output_path), []
    for device, files in choose_devices(user_path(arguments.job), arguments.device).items():
        framework = read_description(device, files, arguments.type_codes)
        marks = list(read_marks(files, framework.problems)) if files.by_kind[HWTS] else None
        texts |= {output / name: text for name, text in framework_files(framework, marks).items()}
        problems += framework.problems
    with writing_into(output):
        for path, text in texts.items():
            with replacing(path) as file:
                os.chmod(file.name, 0o600)
                file.write(text.encode())
    console.show(console.labelled("Incomplete", problems, Verdict.ERROR, most=20) + console.file_lines(texts))
    return ExitStatus.FAILED if problems else ExitStatus.OK


def _show_and_write(document: Document, arguments: argparse.Namespace) -> ExitStatus:
    files = [] if arguments.output_path is None else write_files(document, user_path(arguments.output_path))
    headline = f"incomplete: {document.headline}" if document.incomplete else document.headline
    lines = [Line("Result", headline, document.tone)]
    console.show([*lines, *(Line(label, text) for label, text in document.facts)])
    for section in document.shown:
        console.echo(f"\n{section.title}\n{_table_text(section, arguments.top)}")
    lines = console.labelled("Incomplete", document.incomplete, Verdict.ERROR, most=_LISTED)
    lines += console.labelled("Note", document.notes, most=_LISTED) + console.file_lines(files)
    if lines:
        console.echo("")
        console.show(lines)
    return ExitStatus.FAILED if document.incomplete else ExitStatus.OK


def _table_text(section: Section, top: int) -> str:
    rows = section.spell_rows(top)
    used = [index for index in range(len(section.columns)) if any(row[index] for row in rows)]
    table = [[row[index] for index in used] for row in ([column.title for column in section.columns], *rows)]
    others = sum(max(map(len, column)) + 2 for column in list(zip(*table, strict=True))[1:])
    room = min(max(shutil.get_terminal_size((200, 24)).columns - others - 3, _MIN_NAME_WIDTH), _MAX_NAME_WIDTH)
    for row in table:
        row[0] = row[0] if len(row[0]) <= room else f"{row[0][: room - 3]}..."
    text = console.format_columns(
        table, [n for n, index in enumerate(used) if section.columns[index].unit is Unit.TEXT]
    )
    return text + (f"\n  and {len(section.rows) - top:,} more" if len(section.rows) > top else "")

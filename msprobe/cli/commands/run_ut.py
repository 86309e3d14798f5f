"""`msprobe run_ut`, which mindstudio-probe 26.x calls `acc_check`, and `multi_run_ut`."""

import argparse
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from msprobe.cli import console
from msprobe.cli.options.argument_types import positive, seconds
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.config.config_json.validation import load_replay_settings
from msprobe.core.errors import UserError
from msprobe.core.files.reading import optional_path, user_path
from msprobe.core.text import counted
from msprobe.dump.read.find_dumps import find_dumps
from msprobe.replay.outcomes import ReplayOptions, Status, worst_checked
from msprobe.replay.recorded_calls import RecordedCall, find_single_dump, read_calls
from msprobe.replay.run_ut.check_dump import CheckTotals, check_calls, without_repeats
from msprobe.replay.run_ut.result_files import CheckTables
from msprobe.replay.workers import TIMEOUT, Replayer
from msprobe.report.summary_text import Line

_LISTED = 5
_MAX_WORKERS = 64


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-api_info", "--api_info_file", metavar="DUMP", help="a dump.json, or a folder that holds one")
    add("-d", "--device", nargs="+", default=["0"], help="accelerators' numbers, or names such as cpu (default: 0)")
    add("-j", "--jit_compile", action="store_true", help="on an NPU, compile operators just in time")
    add("--timeout", type=seconds, default=TIMEOUT, metavar="SECONDS", help="for one call (default: %(default)d)")


def add_arguments(parser: argparse.ArgumentParser, workers: int | None = 1) -> None:
    parser.epilog = (
        "Exit status: 1 when a call fails, none was checked, or the input is incomplete; 2 for unusable input."
    )
    add_device_arguments(parser)
    add = parser.add_argument
    add("-o", "--out_path", "--output_path", default=".", metavar="OUT", help="default: the working folder")
    add("-config", "--config_path", metavar="FILE", help="a config.json: white and black lists, or an online check")
    add("-f", "--filter_api", action="store_true", help="leave out calls that repeat an earlier one with other values")
    add("-save_error_data", action="store_true", help="save the tensors of calls that do not pass")
    add("-csv_path", "--result_csv_path", metavar="FILE", help="resume this result file")
    about = f"worker processes, up to {_MAX_WORKERS} (default: {workers or 'one for each usable CPU, up to 8'})"
    add("-n", "--num_splits", "--jobs", type=positive, default=workers, metavar="N", help=about)


def run(arguments: argparse.Namespace) -> ExitStatus:
    settings = load_replay_settings(optional_path(arguments.config_path))
    if (arguments.num_splits or 1) > _MAX_WORKERS:
        raise UserError(f"-n is {arguments.num_splits}", remedy=f"ask for up to {_MAX_WORKERS} workers")
    errors = user_path(settings.error_data_path or ".") / f"ut_error_data{time.strftime('%Y%m%d%H%M%S')}"
    error_folder = str(errors) if arguments.save_error_data else None
    options = ReplayOptions(uses_jit=arguments.jit_compile, with_columns=True, error_folder=error_folder)
    jobs = arguments.num_splits and max(arguments.num_splits, len(arguments.device))
    with Replayer(options, jobs, arguments.timeout) as replayer:
        if settings.is_online:
            from msprobe.capture.log_setup import show_messages
            from msprobe.replay.online.receiver import Receiver

            show_messages()
            return show_totals(*Receiver(settings, replayer, user_path(arguments.out_path)).run())
        calls, incomplete = read_api_calls(arguments)
        totals, used = CheckTotals(incomplete=incomplete), {call.api for call in calls}
        listed = (*settings.white_list, *settings.black_list)
        notes = [f'the dump has no call of "{api}"' for api in listed if api not in used]
        if arguments.filter_api:
            repeats, calls = len(calls), without_repeats(calls)
            notes.append(f"{repeats - len(calls):,} calls repeat an earlier one, and were left out")
        replayer.resolve_devices(arguments.device)
        tables, calls = _open_tables(arguments, calls, totals)
        with tables.failing_until_done(), closing(console.ProgressMeter(verb="replaying", unit="calls")) as meter:
            check_calls(calls, settings, replayer, tables, totals, lambda done: meter("", done, len(calls)))
            for reason in totals.incomplete:
                tables.mark_incomplete(reason)
    files = [tables.result, tables.details]
    return show_totals(totals, [*files, errors] if errors.exists() else files, notes)


def read_api_calls(arguments: argparse.Namespace) -> tuple[list[RecordedCall], list[str]]:
    """Return the calls of the dump, and the reasons for which it is incomplete."""
    if arguments.api_info_file is None:
        raise UserError("there is no dump to replay", remedy="add -api_info dump.json")
    dump, calls = read_calls(find_single_dump(user_path(arguments.api_info_file)))
    if not calls and dump.damage:
        raise UserError(dump.damage, remedy="copy the dump again, or record it again")
    if not calls:
        raise UserError(f"{dump.path} holds no API call", remedy="record at level L1 or mix")
    return calls, list(filter(None, [dump.damage, find_dumps(dump.path).describe_staleness()]))


def show_totals(totals: CheckTotals, files: Sequence[Path], notes: Sequence[str] = ()) -> ExitStatus:
    tone, headline = _verdict_and_headline(totals)
    counts = ", ".join(f"{totals.statuses[status]:,} {status}" for status in Status if totals.statuses[status])
    lines = [Line("Verdict", f"{tone}: {headline}", tone), Line("Calls", counts or "none")]
    lines += console.labelled("Wrong", (f"{name}: {why}" for name, why in totals.failures), Verdict.ERROR, most=_LISTED)
    lines += console.labelled("Skipped", (f"{n:,}: {why}" for why, n in totals.skips.most_common()), most=_LISTED)
    lines += console.labelled("Incomplete", totals.incomplete, Verdict.ERROR) + console.labelled("Note", notes)
    console.show([*lines, *console.file_lines(files)])
    return ExitStatus.FAILED if tone is Verdict.ERROR else ExitStatus.OK


def _verdict_and_headline(totals: CheckTotals) -> tuple[Verdict, str]:
    counts = totals.statuses
    if counts[Status.ERROR]:
        return Verdict.ERROR, f"{counted(counts[Status.ERROR], 'call is', 'calls are')} wrong"
    if totals.incomplete or counts.total() == counts[Status.SKIP]:
        return Verdict.ERROR, "the check is incomplete" if totals.incomplete else "nothing was checked"
    if totals.skips or counts[Status.SKIP] or counts[Status.WARNING]:
        return Verdict.WARNING, "no call is wrong, but some were skipped or overflow"
    return Verdict.PASS, "every call is right"


def _open_tables(
    arguments: argparse.Namespace, calls: list[RecordedCall], totals: CheckTotals
) -> tuple[CheckTables, list[RecordedCall]]:
    """Create or resume the result files, and return them with the calls that are still to be checked."""
    if arguments.result_csv_path is None:
        return CheckTables.create(user_path(arguments.out_path)), calls
    tables, done = CheckTables.resume(user_path(arguments.result_csv_path))
    for name, statuses in done.items():
        totals.statuses[worst_checked(statuses)] += 1
        if Status.ERROR in statuses:
            totals.failures.append((name, "see the earlier rows"))
    return tables, [call for call in calls if call.name not in done]

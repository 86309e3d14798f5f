"""`msprobe run_overflow_check`: does the device cause a call's NaN or infinity, or do its inputs and its dtype?"""

import argparse

from msprobe.cli import console
from msprobe.cli.commands.run_ut import add_device_arguments, read_api_calls
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.diagnosis.nonfinite.kinds import kinds_of_numbers
from msprobe.replay.outcomes import CallCheck, ReplayOptions, Status
from msprobe.replay.recorded_calls import RecordedCall, tensor_leaves
from msprobe.replay.workers import Replayer
from msprobe.report.summary_text import Line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 1 when an overflow is abnormal, or could not be checked; 2 for unusable input."
    add_device_arguments(parser)


def run(arguments: argparse.Namespace) -> ExitStatus:
    calls, incomplete = read_api_calls(arguments)
    with Replayer(ReplayOptions(uses_jit=arguments.jit_compile), len(arguments.device), arguments.timeout) as replayer:
        replayer.resolve_devices(arguments.device)
        lines = list(filter(None, map(_overflow_line, calls, replayer.check(calls))))
    lines += console.labelled("Incomplete", incomplete, Verdict.ERROR)
    console.show(lines or [Line("Verdict", f"none of the {len(calls):,} calls gives NaN or an infinity", Verdict.PASS)])
    return ExitStatus.FAILED if any(line.tone is Verdict.ERROR for line in lines) else ExitStatus.OK


def _overflow_line(call: RecordedCall, check: CallCheck) -> Line | None:
    results = [call.forward.get("output"), (call.backward or {}).get("output")]
    extremes = [leaf.get(key) for _, leaf in tensor_leaves(results) for key in ("Max", "Min")]
    was_nonfinite = bool(kinds_of_numbers(extremes))
    nonfinite = [output for outcome in check.values() for output in outcome.outputs if output.is_nonfinite]
    if wrong := next((output for output in nonfinite if output.status is Status.ERROR), None):
        return Line("Abnormal", f"{call.name}: {wrong.slot}: {wrong.reason}", Verdict.ERROR)
    if was_nonfinite and (remark := next((own.remark for own in check.values() if own.remark), None)):
        return Line("Unchecked" if remark[0] is Status.SKIP else "Abnormal", f"{call.name}: {remark[1]}", Verdict.ERROR)
    reason = nonfinite[0].reason if nonfinite else "the device computes what the CPU does from these inputs"
    return Line("Normal", f"{call.name}: {reason}", Verdict.WARNING) if nonfinite or was_nonfinite else None

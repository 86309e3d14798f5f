"""`msprobe repro`."""

import argparse
import difflib
import shlex

from msprobe.cli import console
from msprobe.cli.status import ExitStatus
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path
from msprobe.dump.model import Phase
from msprobe.dump.read.find_dumps import find_dumps
from msprobe.replay.recorded_calls import find_single_dump, read_calls
from msprobe.replay.workers import require_pytorch
from msprobe.report.summary_text import Line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dump", metavar="DUMP", help="a dump.json, or a folder that holds one")
    add("call", metavar="CALL", help="such as Functional.linear.3.forward, or .backward")
    add("-o", "--output_path", default="repro", metavar="DIR", help="default: ./repro")


def run(arguments: argparse.Namespace) -> ExitStatus:
    require_pytorch("repro")
    dump, calls = read_calls(find_single_dump(user_path(arguments.dump)))
    by_name = {call.name: (call, Phase.FORWARD) for call in calls}
    by_name |= {f"{call.name}.forward": (call, Phase.FORWARD) for call in calls}
    by_name |= {f"{call.name}.backward": (call, Phase.BACKWARD) for call in calls if call.backward is not None}
    if arguments.call not in by_name:
        inside = [call.name for call in dump.calls if call.parent == arguments.call and call.name in by_name]
        near = inside[:5] or difflib.get_close_matches(arguments.call, list(by_name)[:30_000])
        raise UserError(
            f"{dump.path} has no API call {arguments.call}",
            remedy=f"name one such as {', '.join(near)}" if near else "record at level L1 or mix",
        )
    from msprobe.pytorch.replay.repro_script import SCRIPT, TENSORS, write_repro

    folder, device = user_path(arguments.output_path), str((dump.environment or {}).get("device")).partition(":")[0]
    is_real = write_repro(*by_name[arguments.call], device if device in ("npu", "cuda", "xpu") else "cpu", folder)
    notes = [] if is_real else ["the dump holds no tensors, so the inputs are made up, and may not show the fault"]
    notes += filter(None, [find_dumps(dump.path).describe_staleness()])
    command = Line("Run", f"python {shlex.quote(str(folder / SCRIPT))} DEVICE", is_path=True)
    console.show([*console.file_lines([folder / SCRIPT, folder / TENSORS]), command, *console.labelled("Note", notes)])
    return ExitStatus.OK

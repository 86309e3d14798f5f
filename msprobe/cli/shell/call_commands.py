"""The shell's commands that browse a dump: `open`, `list`, `search` and `show`."""

import argparse
from collections.abc import Iterable
from itertools import islice

from msprobe.cli import console
from msprobe.cli.options.argument_types import index, positive
from msprobe.cli.shell.command_table import Session
from msprobe.cli.status import ExitStatus
from msprobe.core.errors import UserError
from msprobe.core.files.reading import optional_path, user_path
from msprobe.dump.frames import parse_frame, user_frame
from msprobe.dump.model import Call, Constant, Content, Malformed, Phase, Role, Tensor
from msprobe.inspection.browsing import OpenDump


def _add_place_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=index, metavar="N", help="default: the first")
    parser.add_argument("--rank", type=index, metavar="N", help="default: the first")


def _add_browsing_arguments(parser: argparse.ArgumentParser, has_limit: bool) -> None:
    if has_limit:
        parser.add_argument("-p", "--print", type=positive, default=50, metavar="N", help="calls to list (default: 50)")
    parser.add_argument("-d", "--dump", metavar="DUMP", help="open this first")
    _add_place_arguments(parser)
    parser.set_defaults(bench=None, fusion_rule_file=None)


def add_open_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dump", metavar="TARGET", help="anything that msprobe compare takes")
    parser.add_argument("bench", nargs="?", metavar="BENCH")
    _add_place_arguments(parser)
    parser.add_argument("-fr", "--fusion_rule_file", metavar="FILE", help="the graph, for Ascend dumps")


def run_open(arguments: argparse.Namespace, session: Session) -> ExitStatus:
    dump = _current_dump(arguments, session)
    table = dump.table
    lines = [f"{table.target}: {len(table.calls):,} calls, {table.mode.value}"]
    if dump.has_bench:
        paired = sum(pair.bench is not None for pair in table.calls)
        lines.append(f"{table.bench}: the bench, with a partner for {paired:,} of them")
    if dump.others:
        lines.append(f"There are {dump.others:,} more steps or ranks: choose with --step and --rank.")
    console.echo_escaped(*lines, *dump.damage)
    return ExitStatus.OK


def add_list_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pattern", nargs="?", default="", metavar="PATTERN", help="a part of the names, or one with *")
    _add_browsing_arguments(parser, has_limit=True)


def run_list(arguments: argparse.Namespace, session: Session) -> ExitStatus:
    calls = (pair.target for pair in _current_dump(arguments, session).matching(arguments.pattern))
    return _print_rows(([call.name, _first_output(call)] for call in calls), arguments.print)


def add_search_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="+", metavar="TEXT", help="such as attn, model.py:42, float16, [8, 64] or nan")
    _add_browsing_arguments(parser, has_limit=True)


def run_search(arguments: argparse.Namespace, session: Session) -> ExitStatus:
    found = _current_dump(arguments, session).searching(" ".join(arguments.text))
    rows = ([pair.target.name, "" if fact == pair.target.name else fact] for pair, fact in found)
    return _print_rows(rows, arguments.print)


def add_show_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("call", metavar="CALL", help="its name, or enough of it")
    _add_browsing_arguments(parser, has_limit=False)


def run_show(arguments: argparse.Namespace, session: Session) -> ExitStatus:
    dump = _current_dump(arguments, session)
    pair = dump.call(arguments.call)
    call = pair.target
    console.echo_escaped(call.name)
    if call.parent:
        console.echo_escaped(f"in {call.parent}")
    if dump.has_bench:
        console.echo_escaped(f"bench: {pair.bench.name if pair.bench else 'no such call'}")
    rows = [["Value", "Dtype", "Shape", "Max", "Min", "Mean", "Norm"]]
    for row in pair.rows:
        rows.append([row.target.slot or row.target.name, *_content_cells(dump.content(row.target))])
        if dump.has_bench and row.bench:
            rows.append(["  bench", *_content_cells(dump.content(row.bench))])
    console.echo(console.format_columns(rows, left=[0, 1, 2]))
    if stack := call.stack or _forward_stack(dump, call):
        own = user_frame(stack)
        frames = [(parse_frame(text), " ".join(text.split())) for text in reversed(stack)]
        lines = [f"{'>' if frame and frame == own else ' '} {frame or text}" for frame, text in frames]
        console.echo_escaped(f"Stack{'' if call.stack else ' of its forward'}, the innermost last:", *lines)
    return ExitStatus.OK


def _current_dump(arguments: argparse.Namespace, session: Session) -> OpenDump:
    ranks, steps = ([] if number is None else [number] for number in (arguments.rank, arguments.step))
    if arguments.dump is not None:
        bench, fusion = optional_path(arguments.bench), optional_path(arguments.fusion_rule_file)
        session.dump = OpenDump(user_path(arguments.dump), bench, ranks, steps, fusion)
    elif ranks or steps or session.dump is None:
        cause = "--step and --rank go with the dump's path" if session.dump else "no dump is open"
        raise UserError(cause, remedy="open DUMP, or add -d DUMP")
    return session.dump


def _print_rows(rows: Iterable[list[str]], limit: int) -> ExitStatus:
    rest = iter(rows)
    shown, more = list(islice(rest, limit)), sum(1 for _ in rest)
    console.echo(console.format_columns(shown, left=[0, 1]) if shown else "no call fits")
    if more:
        console.echo(f"and {more:,} more: -p N lists N")
    return ExitStatus.OK if shown else ExitStatus.FAILED


def _first_output(call: Call) -> str:
    outputs = (value.content for value in call.values if value.role is Role.OUTPUT and type(value.content) is Tensor)
    return " ".join(_content_cells(tensor)[:2]) if (tensor := next(outputs, None)) else ""


def _content_cells(content: Content) -> list[str]:
    if isinstance(content, Tensor):
        statistics = content.max, content.min, content.mean, content.norm
        return [content.dtype, str(list(content.shape)), *("" if x is None else f"{x:.6g}" for x in statistics)]
    if isinstance(content, Constant):
        return [content.type, f"{content.value!r:.80}"]
    return ["unreadable", content.reason] if isinstance(content, Malformed) else ["None"]


def _forward_stack(dump: OpenDump, call: Call) -> tuple[str, ...]:
    calls = (pair.target for pair in dump.table.calls)
    same = (c for c in calls if (c.operator, c.number, c.phase) == (call.operator, call.number, Phase.FORWARD))
    return next((forward.stack for forward in same), ())

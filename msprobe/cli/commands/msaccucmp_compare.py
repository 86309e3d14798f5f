"""`msaccucmp compare` and `msaccucmp file_compare`."""

import argparse
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from msprobe.ascend.compare.operator_request import METRICS, CustomMetric, NetworkOptions, OperatorRequest
from msprobe.ascend.report.operator_advice import advice_text
from msprobe.ascend.report.operator_sheet import mapping_text, metric_cell
from msprobe.cli import console
from msprobe.cli.commands.convert import chosen_slot
from msprobe.cli.options.argument_types import index, output_number, positive
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Table
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.output import ResultFolder, replacing, writing_into
from msprobe.core.files.reading import optional_path, user_path
from msprobe.core.files.user_code import find_scripts
from msprobe.core.text import printable
from msprobe.pipeline.job import run_job
from msprobe.report.result_names import Output, file_stem
from msprobe.report.summary_text import Line, screen

_FILE_METRICS = (*METRICS[:4], *METRICS[6:])


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--my_dump_path", required=True, metavar="TARGET", help="the run under test")
    add("-g", "--golden_dump_path", required=True, metavar="BENCH", help="the reference")
    add("-out", "--output", default=".", metavar="FOLDER", help="default: the working folder")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_arguments(parser)
    add = parser.add_argument
    add("-f", "--fusion_rule_file", metavar="JSON", help="the target's graph, or a folder of graphs")
    add("-q", "--quant_fusion_rule_file", metavar="JSON", help="the quantiser's graph")
    add("-cf", "--close_fusion_rule_file", metavar="JSON", help="the bench's graph, built with fusion off")
    add("-alg", "--algorithm", nargs="+", default=["all"], metavar="METRIC", help="names or numbers; default: all")
    add("-a", "--algorithm_options", metavar="Name:key=value", help="for the metrics of -c")
    add("-c", "--custom_script_path", metavar="FOLDER", help="run its algorithm/ and format_convert/ scripts")
    one = parser.add_mutually_exclusive_group().add_argument
    one("-r", "--range", metavar="START,END,STEP", help="only these operators, by their ids")
    one("-s", "--select", metavar="ID,ID", help="only these operators")
    add("-map", "--mapping", action="store_true", help="only list which files pair")
    add("-overflow_detection", action="store_true", help="add the column OverFlow")
    add("-advisor", action="store_true", help="that, and advisor_summary.txt")
    add("-max", "--max_cmp_size", type=index, default=0, metavar="N", help="only each tensor's first N elements")
    add("-ffts", action="store_true", help="compare FFTS+ slices one by one")
    add("-v", "--version", choices=("1", "2"), help="accepted; each file tells its version")
    add("-p", "--post_process", choices=("0", "1"), help="accepted; it was for .h5 files")

    group = parser.add_argument_group("every element of one tensor")
    group.add_argument("-op", "--op_name", metavar="OPERATOR")
    one = group.add_mutually_exclusive_group().add_argument
    one("-o", "--output_tensor", type=output_number, metavar="N", help="default: output 0")
    one("-i", "--input_tensor", type=index, metavar="N")
    group.add_argument("-n", "--topn", type=positive, default=20, metavar="N", help="the worst to list (default: 20)")
    group.add_argument("-ml", "--max_line", type=positive, default=1_000_000, metavar="N", help="rows in each file")
    group.add_argument("--ignore_single_op_result", action="store_true", help="write only the worst and the summary")


def run(arguments: argparse.Namespace) -> ExitStatus:
    request, folder = _read_request(arguments, _read_options(arguments)), user_path(arguments.output)
    if arguments.op_name is not None:
        return _run_detail(request, arguments, folder)
    if chosen_slot(arguments):
        raise UserError("a tensor was chosen without its operator", remedy="add -op OPERATOR")
    if arguments.mapping:
        return _run_mapping(request, folder)
    tables: list[Table] = []
    status = compare_operators(request, folder, tables)
    if request.target.is_file():
        console.echo("\n".join(_metric_lines(tables)))
    if arguments.advisor:
        text = "".join(map(advice_text, tables))
        with writing_into(folder), replacing(folder / "advisor_summary.txt") as file:
            file.write(text.encode())
        console.echo(text.rstrip())
    return status


def run_files(arguments: argparse.Namespace) -> ExitStatus:
    request = _read_request(arguments, NetworkOptions(metrics=_FILE_METRICS))
    if not all(path.suffix.lower() == ".npy" for path in (request.target, request.bench)):
        raise UserError("file_compare takes two .npy files", remedy="for dumps and folders, use msaccucmp compare")
    tables: list[Table] = []
    outcome = run_job(request, None, tables.append)
    if not (lines := list(_metric_lines(tables))):
        causes = [*outcome.summary.incomplete, *(finding.message for finding in outcome.summary.findings)]
        raise TensorFileError(causes[0], remedy="name two sound files with equally many elements")
    with ResultFolder(user_path(arguments.output)) as results:
        final = results.write("file_result", "txt", "".join(f"{line}\n" for line in lines))
    console.echo("\n".join(lines))
    console.show(screen(outcome.summary, [final], False))
    return ExitStatus.FAILED if outcome.summary.incomplete else ExitStatus.OK


def compare_operators(request: OperatorRequest, folder: Path, tables: list[Table]) -> ExitStatus:
    """Compare, write and show the results, and add each result table to `tables`."""
    with closing(console.ProgressMeter()) as meter:
        outcome = run_job(request, Output(folder, excel=False), tables.append, meter)
    console.show(outcome.lines())
    return ExitStatus.FAILED if outcome.summary.incomplete else ExitStatus.OK


def _read_request(arguments: argparse.Namespace, options: NetworkOptions) -> OperatorRequest:
    return OperatorRequest(user_path(arguments.my_dump_path), user_path(arguments.golden_dump_path), network=options)


def _read_options(arguments: argparse.Namespace) -> NetworkOptions:
    scripts = optional_path(arguments.custom_script_path)
    custom = _custom_metrics(scripts, arguments.algorithm_options)
    selects = None if arguments.range is None else _operator_range(arguments.range)
    return NetworkOptions(
        fusion=optional_path(arguments.fusion_rule_file),
        quantization=optional_path(arguments.quant_fusion_rule_file),
        bench_fusion=optional_path(arguments.close_fusion_rule_file),
        metrics=_chosen_metrics(arguments.algorithm, custom),
        custom_metrics=custom,
        layout_scripts=scripts,
        selects=selects if arguments.select is None else _operator_list(arguments.select),
        max_elements=arguments.max_cmp_size or None,
        joins_slices=not arguments.ffts,
        shows_overflow=arguments.overflow_detection or arguments.advisor,
    )


def _pair_without_measuring(request: OperatorRequest) -> list[Table]:
    from msprobe.ascend.compare.network_pairing import NetworkPairing

    pairing = NetworkPairing(request)
    return [pairing.pair_calls(pair).table for pair in pairing.plan.pairs]


def _run_mapping(request: OperatorRequest, folder: Path) -> ExitStatus:
    tables = _pair_without_measuring(request)
    with ResultFolder(folder) as results:
        for table in tables:
            results.write(file_stem(table.place, "mapping"), "csv", mapping_text(table))
    console.show(Line("Files", str(file), is_path=True) for file in results.files)
    return ExitStatus.OK


def _run_detail(request: OperatorRequest, arguments: argparse.Namespace, folder: Path) -> ExitStatus:
    from msprobe.ascend.report.operator_detail import DetailRequest, write_detail

    table, *others = _pair_without_measuring(request)
    if others:
        raise UserError(f"{request.target} holds several devices or models", remedy="with -op, name one step's folder")
    rows_per_file = None if arguments.ignore_single_op_result else arguments.max_line
    wanted = DetailRequest(arguments.op_name, chosen_slot(arguments) or "output.0", arguments.topn, rows_per_file)
    files, tops = write_detail(table, wanted, folder)
    for kind, lines in tops.items():
        console.echo(f"The largest {kind} errors")
        console.echo(console.format_columns([line.replace("\t", "").split(",") for line in lines]))
    count = Line("Files", f"{len(files)} files in {folder}, and", is_path=True)
    console.show([count, Line("", str(files[-1]), is_path=True)])
    return ExitStatus.OK


def _metric_lines(tables: list[Table]) -> Iterator[str]:
    rows = [row for table in tables for row in table.rows() if row.metrics]
    for row in rows:
        prefix = f"{row.target.name} " if len(rows) > 1 else ""
        yield from (printable(f"{prefix}{name}: {metric_cell(metric)}") for name, metric in (row.metrics or {}).items())


def _custom_metrics(folder: Path | None, settings: str | None) -> dict[str, CustomMetric]:
    """Find the metric scripts in a folder. `settings` reads `Name:key=value,key=value;Other:key=value`."""
    scripts = find_scripts(folder / "algorithm", "alg_") if folder else {}
    if folder and not (scripts or find_scripts(folder / "format_convert", "convert_")):
        raise UserError(
            f"{folder} holds no algorithm/alg_NAME.py and no format_convert/convert_SOURCE_to_TARGET.py",
            remedy="name the folder that holds one of those two folders",
        )
    given: dict[str, dict[str, str]] = {}
    for entry in filter(str.strip, (settings or "").split(";")):
        name, _, listed = (part.strip() for part in entry.partition(":"))
        pairs = [pair.partition("=") for pair in listed.split(",")]
        if name not in (*scripts, *METRICS) or not all(key.strip() and equals for key, equals, _ in pairs):
            raise UserError(f"cannot use {entry!r} in -a", remedy="write Name:key=value for a metric of -c")
        given.setdefault(name, {}).update((key.strip(), value.strip()) for key, _, value in pairs)
    return {name: CustomMetric(script, given.get(name, {})) for name, script in scripts.items()}


def _chosen_metrics(words: list[str], custom: dict[str, CustomMetric]) -> tuple[str, ...]:
    known = dict.fromkeys((*METRICS, *custom))
    spellings = {name.lower(): [name] for name in known} | {str(n): [name] for n, name in enumerate(METRICS)}
    spellings["all"] = list(known)
    chosen = re.findall(r"[^\s,]+", " ".join(words))
    if unknown := [word for word in chosen or [""] if word.lower() not in spellings]:
        raise UserError(f"there is no metric {unknown[0]!r}", remedy=f"choose all, 0 to 9, or {', '.join(known)}")
    return tuple(dict.fromkeys(name for word in chosen for name in spellings[word.lower()]))


def _operator_range(text: str) -> Callable[[int, int], bool]:
    match = re.fullmatch(r"([0-9]{0,9}),(-1|[0-9]{0,9}),([1-9][0-9]{0,8})?", text.replace(" ", ""))
    if match is None or 0 <= int(match[2] or -1) < int(match[1] or 1):
        raise UserError(f"cannot use the range {text!r}", remedy="write start,end,step, such as 1,-1,1")
    return partial(_is_in_range, int(match[1] or 1), int(match[2] or -1), int(match[3] or 1))


def _operator_list(text: str) -> Callable[[int, int], bool]:
    if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", text.replace(" ", "")):
        raise UserError(f"cannot use the selection {text!r}", remedy="list operators' ids, such as 3,7")
    chosen = set(map(int, text.split(",")))
    return lambda sequence, last: sequence in chosen


def _is_in_range(start: int, end: int, step: int, sequence: int, last: int) -> bool:
    """Say whether a range selects an operator. Its end is always included, and -1 is the last operator."""
    end = last if end < 0 else min(end, last)
    return start <= sequence and (sequence == end or sequence in range(start, end, step))

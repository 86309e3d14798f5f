"""The shell's commands that print a tensor (`pt`) and compare two (`cn`)."""

import argparse
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from msprobe.cli import console
from msprobe.cli.options.argument_types import positive, tolerance
from msprobe.cli.shell.command_table import Session
from msprobe.cli.status import ExitStatus
from msprobe.core.dtypes import Dtype
from msprobe.core.errors import MsprobeError, UserError
from msprobe.core.files.output import writing_into
from msprobe.core.files.reading import user_path
from msprobe.core.statistics.elements import Element
from msprobe.formats.lazy import Readable
from msprobe.formats.stored import widened
from msprobe.inspection.closeness import measure_closeness
from msprobe.inspection.distribution import Distribution, describe, histogram
from msprobe.inspection.exports import write_plot, write_text
from msprobe.inspection.opening import Opened, Reading, open_tensor
from msprobe.inspection.subscripts import apply_subscript

MAX_UNASKED_TEXT = 1_000_000  # elements, which take about 10 MB
_PER_ROW, _ROWS = 8, 16
_BINS, _BAR = 12, 40
_SUBSCRIPTED = re.compile(r"(.+?)(\[[^\[\]]*\])")
_NAME_HELP = "a tensor file, or a value of the open dump; a slice may follow: x.npy[0,:8]"


def _add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", "--key", help="in a file of several tensors; in an Ascend dump, such as input.0")
    add("--slice", metavar="SLICE", help="as NumPy writes it: [0,2:5,...]")
    add("--dtype", help="read the bytes as this, such as bfloat16")
    add("-f", "--format", type=str.upper, metavar="LAYOUT", help="for an Ascend dump; default: NCHW, NCDHW or ND")


def add_pt_arguments(parser: argparse.ArgumentParser) -> None:
    one = parser.add_mutually_exclusive_group(required=True).add_argument
    one("tensor", nargs="?", metavar="TENSOR", help=_NAME_HELP)
    one("-n", "--name", metavar="TENSOR", help="the same")
    _add_reading_arguments(parser)
    parser.add_argument("--plot", nargs="?", const="", metavar="FILE", help="save a picture; default: ./NAME.png")
    one = parser.add_mutually_exclusive_group().add_argument
    one("--txt", nargs="?", const="", metavar="FILE", help="write the text file, however large")
    about = f"do not write FILE.npy.txt, as is done up to {MAX_UNASKED_TEXT:,} elements"
    one("--no-txt", action="store_true", help=about)


def run_pt(arguments: argparse.Namespace, session: Session) -> ExitStatus:
    opened = _open(arguments.tensor if arguments.name is None else arguments.name, arguments, session)
    tensor, found = opened.tensor, describe(opened.tensor)
    if tensor.count:
        console.echo(console.format_columns(list(_value_rows(tensor))))
    console.echo_escaped(_summary_line(tensor, found), *_detail_lines(tensor, found), *_histogram_lines(tensor, found))
    console.echo_escaped(f"Path: {opened.name}", *_remarks(opened))
    if arguments.txt is not None or (opened.npy_file and not arguments.no_txt):
        console.echo_escaped(f"TextFile: {_write_text_file(opened, arguments.txt)}")
    if arguments.plot is not None:
        picture = user_path(arguments.plot or f"{_file_name(opened)}.png")
        with writing_into(picture.parent):
            write_plot(picture, opened.name, tensor, found)
        console.echo_escaped(f"Plot: {picture}")
    return ExitStatus.OK


def add_cn_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 when the shapes agree and all elements are close, and otherwise 1."
    add = parser.add_argument
    add("tensors", nargs="*", metavar="TENSOR", help="in place of -m and -g; one value of the open dump names both")
    add("-m", "--my_dump_path", metavar="TENSOR", help=_NAME_HELP)
    add("-g", "--golden_dump_path", metavar="TENSOR", help="the reference")
    add("-p", "--print", type=positive, default=20, metavar="N", help="elements to list (default: 20)")
    add("-s", "--save", action="store_true", help="write both as text, as pt does")
    add("-al", "--atol", type=tolerance, default=0.001, help="absolute tolerance (default: 0.001)")
    add("-rl", "--rtol", type=tolerance, default=0.001, help="relative tolerance (default: 0.001)")
    _add_reading_arguments(parser)


def run_cn(arguments: argparse.Namespace, session: Session) -> ExitStatus:
    sides = _open_both(arguments, session)
    target, bench = (side.tensor for side in sides)
    result = measure_closeness(target, bench, arguments.atol, arguments.rtol, arguments.print)
    longer = target if target.count >= bench.count else bench
    for title, elements in (("Top", result.first), ("Error", result.first_failing), ("Worst", result.worst)):
        if elements:
            rows = _element_rows(elements, longer.shape, target, bench)
            console.echo(f"{title} Item Table\n{console.format_columns(rows, left=[4])}")
    for label, side in zip(("Left", "Right"), sides, strict=True):
        text = [f"TxtFile: {_write_text_file(side, None)}"] if arguments.save else []
        facts = [f"NpyFile: {side.name}", *text, f"NpySpec: {_summary_line(side.tensor, describe(side.tensor))}"]
        console.echo_escaped(f"{label}:", *(f"  {line}" for line in (*facts, *_remarks(side))))
    if target.shape != bench.shape:
        padding = ", and the shorter was padded with zeros" if target.count != bench.count else ""
        console.echo(f"Warning: the shapes differ, so both were flattened{padding}")
    is_close = not result.failing and target.count == bench.count
    difference = result.difference
    deviation = difference.deviation
    has_cosine = difference.cosine is not None and not deviation.target_nonfinite + deviation.bench_nonfinite
    console.echo_escaped(
        f"NumCnt: {result.count}",
        f"AllClose: {is_close}",
        f"CosSim: {f'{difference.cosine:.8f}' if has_cosine else 'nan'}",
        f"ErrorPer: {result.failing / max(result.count, 1)}  (rl= {arguments.rtol}, al= {arguments.atol})",
        f"RelativeL2: {deviation.relative_l2:.3e}",
        f"Kind: {result.kind}",
    )
    return ExitStatus.OK if is_close and target.shape == bench.shape else ExitStatus.FAILED


def _open_both(arguments: argparse.Namespace, session: Session) -> tuple[Opened, Opened]:
    given = (arguments.my_dump_path, *arguments.tensors, arguments.golden_dump_path)
    names = [name for name in given if name is not None]
    is_value = (
        len(names) == 1 and session.dump is not None and session.dump.row(_split_subscript(names[0])[0]) is not None
    )
    if len(names) != 2 and not is_value:
        raise UserError("cn needs two tensors, or one value of the open dump", remedy="cn -m TARGET -g BENCH")
    # A bench that is named apart from the target is a value of the open dump's target, unless that has a bench.
    is_named_apart = arguments.golden_dump_path is not None or len(arguments.tensors) > 1
    is_bench = not is_named_apart or (session.dump is not None and session.dump.has_bench)
    return _open(names[0], arguments, session), _open(names[-1], arguments, session, is_bench)


def _open(text: str, arguments: argparse.Namespace, session: Session, is_bench: bool = False) -> Opened:
    name, subscript = _split_subscript(text)
    dump, path = session.dump, user_path(name)
    if dump and (row := dump.row(name)):
        opened = dump.tensor(row, is_bench)
    else:
        is_plain = path.suffix.lower() in (".npy", ".bin")  # of a pair, one side may have keys and layouts, and one not
        is_exempt = is_plain and hasattr(arguments, "tensors")
        key, layout = (None, None) if is_exempt else (arguments.key, arguments.format)
        opened = open_tensor(path, Reading(key, arguments.dtype, layout))
    for cut in filter(None, (subscript, arguments.slice)):
        sliced = apply_subscript(opened.tensor, cut)
        opened = opened._replace(name=f"{opened.name}[{cut.strip('[]')}]", tensor=sliced, npy_file=None)
    return opened


def _split_subscript(text: str) -> tuple[str, str | None]:
    match = None if os.path.exists(user_path(text)) else _SUBSCRIPTED.fullmatch(text)
    return (match[1], match[2]) if match else (text, None)


def _write_text_file(opened: Opened, named: str | None) -> str:
    """Write a tensor as text, and return the path or why not. `named` is the value of `--txt`, if that was given."""
    usual = Path(f"{opened.npy_file or _file_name(opened)}.txt")
    path, count = user_path(named) if named else usual, opened.tensor.count
    if named and path.suffix.lower() not in (".txt", ".csv", ".dat", ".log") and path.is_file():
        raise UserError(f"{path} exists, and is no text file", remedy="name a .txt file")
    stale = "; the one there may be stale" if named is None and path.exists() else ""
    if named is None and count > MAX_UNASKED_TEXT:
        return f"not written, as it would take about {count / 1e5:,.0f} MB; pt --txt writes it{stale}"
    try:
        with writing_into(path.parent):
            write_text(path, opened.tensor)
    except MsprobeError as error:
        if named is not None:
            raise
        return f"not written: {error.cause}; pt --txt FILE writes it elsewhere{stale}"
    return str(path)


def _file_name(opened: Opened) -> str:
    return re.sub(r"[^\w.,-]+", "_", opened.name.rpartition("/")[2]).strip("_")[-200:]


def _remarks(opened: Opened) -> list[str]:
    return [f"{label}: {text}" for label, text in (("Device", opened.stored_as), ("Note", opened.remark)) if text]


def _format_number(value: complex, dtype: Dtype) -> str:
    """Format a value with the digits that tell it from its neighbours in float32, or in a wider dtype."""
    if isinstance(value, float) and dtype.size <= 4 and not 3.4e38 < abs(value) < math.inf:
        return str(np.float32(value))
    return f"{value:.7g}" if isinstance(value, complex) else str(value)


def _value_rows(tensor: Readable) -> Iterator[list[str]]:
    values = widened(next(tensor.blocks(_PER_ROW * _ROWS))).tolist()
    yield ["Index", "Data"]
    for start in range(0, len(values), _PER_ROW):
        row = values[start : start + _PER_ROW]
        yield [str(start), *(f"{x:.6g}" if isinstance(x, float | complex) else str(x) for x in row)]
    if tensor.count > len(values):
        yield ["..."]


def _summary_line(tensor: Readable, found: Distribution) -> str:
    high, low, mean = (_format_number(value, tensor.dtype) for value in found.with_nonfinite())
    return f"[Shape: {tensor.shape}] [Dtype: {tensor.dtype.name}] [Max: {high}] [Min: {low}] [Mean: {mean}]"


def _detail_lines(tensor: Readable, found: Distribution) -> Iterator[str]:
    counts = {"Count": tensor.count, "NaN": found.nan, "+Inf": found.positive_inf, "-Inf": found.negative_inf}
    yield " ".join(f"[{label}: {count}]" for label, count in (counts | {"Zeros": found.zeros}).items())
    if found.finite:
        is_partial = found.finite < tensor.count
        numbers = {"Max": found.max, "Min": found.min, "Mean": found.mean} if is_partial else {}
        numbers |= {"Std": found.deviation, "Norm": found.norm}
        cells = " ".join(f"[{label}: {_format_number(value, tensor.dtype)}]" for label, value in numbers.items())
        yield f"Finite elements: {cells}" if is_partial else cells
    if tensor.dtype.kind == "complex":
        yield "The statistics are those of the magnitudes."


def _histogram_lines(tensor: Readable, found: Distribution) -> Iterator[str]:
    counts, edges = (array.tolist() for array in histogram(tensor, found, _BINS))
    digits = next((n for n in range(3, 17) if len({f"{edge:.{n}g}" for edge in edges}) == len(set(edges))), 17)
    rows = [
        [f"{low:.{digits}g}", "to", f"{high:.{digits}g}", str(count), "#" * math.ceil(_BAR * count / max(counts))]
        for low, high, count in zip(edges, edges[1:], counts, strict=False)
    ]
    yield from ["Histogram", *console.format_columns(rows, left=[4]).splitlines()] if rows else ()


def _element_rows(
    elements: list[Element], shape: tuple[int, ...], target: Readable, bench: Readable
) -> list[list[str]]:
    rows = [["Index", "Left", "Right", "Diff", "At"]]
    for place, left, right, gap in elements:
        index = [int(axis) for axis in np.unravel_index(place, shape)]
        numbers = _format_number(left, target.dtype), _format_number(right, bench.dtype), f"{gap:.6g}"
        rows.append([str(place), *numbers, str(index)])
    return rows

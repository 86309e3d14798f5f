"""mindstudio-probe's Python functions for comparing, as versions 8.x and 26.x take them. They return nothing."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from msprobe.comparison.request import Request
from msprobe.comparison.results import Table, Verdict
from msprobe.config.compare_input import parse_compare_input
from msprobe.config.mappings import load_matching
from msprobe.core.errors import UserError
from msprobe.core.files.reading import PathLike, user_path
from msprobe.pipeline.job import run_job
from msprobe.report.result_names import Output
from msprobe.report.sheets.columns import Dialect
from msprobe.report.summary_text import as_text, row_lines

_log = logging.getLogger("msprobe")
_MATCHING_KEYWORDS = ("fuzzy_match", "data_mapping", "cell_mapping", "api_mapping", "layer_mapping")


def compare_as_v8(input_param: Mapping[str, Any], output_path: PathLike, **kwargs: Any) -> None:
    """Compare two dumps as mindstudio-probe 1.x and 8.x do, or with the `xlsx` keyword as its 26.x does."""
    if "xlsx" in kwargs:
        compare_as_v26(input_param, output_path, **kwargs)
    else:
        kwargs.setdefault("highlight", True)
        _compare(input_param, output_path, Dialect.V8, xlsx=True, **kwargs)


def compare_as_v26(input_param: Mapping[str, Any], output_path: PathLike, **kwargs: Any) -> None:
    _compare(input_param, output_path, Dialect.V26, **kwargs)


def _compare(
    input_param: Mapping[str, Any],
    output_path: PathLike,
    dialect: Dialect,
    *,
    xlsx: bool = False,
    highlight: bool = False,
    auto_analyze: bool = True,
    suffix: str = "",
    stack_mode: bool = False,  # the stack column is always written
    is_print_compare_log: bool = False,
    **others: Any,
) -> None:
    for keyword in others:
        if keyword not in _MATCHING_KEYWORDS:
            raise UserError(f"unknown keyword {keyword}", remedy="check its spelling")
    if not re.fullmatch(r"[\w.+-]*", suffix):
        raise UserError(f"suffix is {suffix!r}", remedy="use only letters, digits and _ . + -")
    given = parse_compare_input(input_param, "input_param")
    matching = load_matching(**others, common=given.common, map_dict=given.map_dict)
    request = Request(given.target, given.bench, given.ranks or (), given.steps or (), given.stack, matching=matching)
    output = Output(user_path(output_path), dialect, xlsx, highlight, auto_analyze and dialect is Dialect.V8, suffix)
    on_table = _log_rows if is_print_compare_log or given.log_rows else None
    outcome = run_job(request, output, on_table)
    level = logging.INFO if outcome.summary.verdict is Verdict.PASS else logging.WARNING
    _log.log(level, "%s", as_text(outcome.lines()))


def _log_rows(table: Table) -> None:
    if _log.isEnabledFor(logging.INFO):
        for line in row_lines(table):
            _log.info("%s", line)

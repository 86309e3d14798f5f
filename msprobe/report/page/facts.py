"""What the page says of a run, its tables and its findings, as JSON. The words are the terminal's."""

from collections.abc import Iterable
from typing import Any

from msprobe.comparison.results import Cause, ErrorMap, Finding, Summary, Table
from msprobe.dump.model import Tensor, Value
from msprobe.report.page.packed_rows import describe
from msprobe.report.story import ADVICE, coverage_text, group_text, headline, place_text

Facts = dict[str, Any]
_MAX_REMARKS = 200  # of each sort


def run_facts(summary: Summary) -> Facts:
    return {
        "verdict": summary.verdict,
        "headline": headline(summary),
        "coverage": coverage_text(summary),
        "incomplete": _abridged(summary.incomplete),
        "unchecked": _abridged([*summary.unmatched, *summary.warnings]),
        "settings": _abridged(summary.settings),
        "ranks": [
            {"text": group_text(group), "verdict": group.verdict, "isOdd": group.is_odd}
            for group in summary.rank_groups[:_MAX_REMARKS]
        ],
        "notes": _abridged(summary.notes),
    }


def table_facts(table: Table, file: str) -> Facts:
    place = table.place
    return {
        "label": "/".join(filter(None, (place.section, *place.label, "debug" * place.is_debug))),
        "step": place.step or 0,
        "rank": place.rank or 0,
        "target": str(table.target or ""),
        "bench": str(table.bench or ""),
        "mode": table.mode.value,
        "file": file,
        "verdict": table.summary.verdict,
        "coverage": coverage_text(table.summary),
        "rowCount": table.summary.rows.total(),
    }


def finding_facts(finding: Finding) -> Facts:
    return {
        "call": finding.call,
        "row": finding.row,
        "step": finding.step,
        "rank": finding.rank,
        "place": place_text(finding),
        "kind": finding.kind,
        "message": finding.message,
        "advice": ADVICE[finding.kind],
        "replay": finding.replay,
        "repro": finding.repro,
        "source": finding.source,
        "stack": [" ".join(frame.split()) for frame in finding.stack],
        "modules": finding.modules,
        "errorIn": _number(finding.error_in),
        "errorOut": _number(finding.error_out),
        "allowed": _number(finding.allowed),
        "inheritedRows": finding.inherited_rows,
    }


def evidence_facts(cause: Cause) -> Facts:
    """What a finding leaves out: the tensor on both sides, and where in it the error lies."""
    row = cause.row
    return {
        "sides": [_side(row.target), _side(row.bench)],
        "isNonfinite": bool(row.deviation and row.deviation.nonfinite_mismatches),
        "isBenchZero": bool(row.deviation and not row.deviation.scale),
        "map": cause.error_map and _map(cause.error_map),
    }


def _side(value: Value | None) -> list[str]:
    if value is None:
        return ["absent"]
    content = value.content
    statistics = (content.max, content.min, content.mean, content.norm) if isinstance(content, Tensor) else ()
    return [describe(content), *("" if statistic is None else f"{statistic:.6g}" for statistic in statistics)]


def _map(error_map: ErrorMap) -> Facts:
    return {
        "shape": error_map.shape,
        "rowStep": error_map.row_step,
        "columnStep": error_map.column_step,
        "cells": [" ".join(f"{cell:.2g}" for cell in line) for line in error_map.cells],
    }


def _number(value: float | None) -> str | None:
    """As text that JavaScript's `Number` reads, since JSON has no infinity."""
    return None if value is None else repr(float(value)).replace("inf", "Infinity")


def _abridged(texts: Iterable[str]) -> list[str]:
    kept = list(texts)
    if len(kept) > _MAX_REMARKS:
        kept[_MAX_REMARKS:] = [f"and {len(kept) - _MAX_REMARKS:,} more, which the summary file lists"]
    return kept

"""What the page says of a run, its tables and its findings, as JSON. The words are the terminal's."""

from collections.abc import Sequence
from typing import Any

from msprobe.comparison.results import Cause, ErrorMap, Finding, Summary, Table, Verdict
from msprobe.diagnosis.findings.rank_groups import describe_places
from msprobe.dump.model import Tensor, Value
from msprobe.report.page.packed_rows import describe_content
from msprobe.report.result_names import table_label
from msprobe.report.summary_text import ADVICE, coverage_text, evidence_text, headline, rank_group_text

Facts = dict[str, Any]


def run_facts(summary: Summary) -> Facts:
    return {
        "verdict": summary.verdict,
        "headline": headline(summary),
        "effects": summary.effects,
        "coverage": coverage_text(summary),
        "incomplete": summary.incomplete,
        "unchecked": [*summary.unmatched, *summary.warnings],
        "settings": summary.settings,
        "ranks": [
            {"text": rank_group_text(group), "verdict": group.verdict, "isOdd": group.is_odd}
            for group in summary.rank_groups
        ],
        "notes": summary.notes,
        "advice": ADVICE,
    }


def table_facts(table: Table, file: str) -> Facts:
    place = table.place
    return {
        "label": table_label(place),
        "step": place.step or 0,
        "rank": place.rank or 0,
        "target": str(table.target or ""),
        "bench": str(table.bench or ""),
        "mode": table.mode.value,
        "file": file,
        "verdict": table.summary.verdict,
        "coverage": coverage_text(table.summary),
        "isOrigin": any(cause.verdict is Verdict.ERROR for cause in table.causes),
        "rowCount": table.summary.rows.total(),
    }


def finding_facts(findings: Sequence[Finding]) -> Facts:
    """Describe the first of the findings that share a number, with the steps, ranks and later calls of them all."""
    finding = findings[0]
    places = {(each.step or 0, rank) for each in findings for rank in each.ranks}
    return {
        "number": finding.number,
        "call": finding.call,
        "places": describe_places(places),
        "isRepeated": len(places) > 1,
        "kind": finding.kind,
        "message": finding.message,
        "evidence": evidence_text(finding),
        "repeats": list(dict.fromkeys(call for each in findings for call in each.repeats)),
        "replay": finding.replay,
        "repro": finding.repro,
        "source": finding.source,
        "modules": finding.modules,
        "errorIn": _js_number(finding.error_in),
        "errorOut": _js_number(finding.error_out),
        "allowed": _js_number(finding.allowed),
        "inheritedRows": finding.inherited_rows,
    }


def evidence_facts(cause: Cause) -> Facts:
    """Describe the tensor at fault on both sides, and where in it the error lies."""
    row = cause.row
    return {
        "sides": [_describe_side(row.target), _describe_side(row.bench)],
        "isNonfinite": bool(row.deviation and row.deviation.nonfinite_mismatches),
        "isBenchZero": bool(row.deviation and not row.deviation.scale),
        "map": cause.error_map and _error_map_facts(cause.error_map),
    }


def _describe_side(value: Value | None) -> list[str]:
    if value is None:
        return ["absent"]
    content = value.content
    statistics = (content.max, content.min, content.mean, content.norm) if isinstance(content, Tensor) else ()
    return [describe_content(content), *("" if statistic is None else f"{statistic:.6g}" for statistic in statistics)]


def _error_map_facts(error_map: ErrorMap) -> Facts:
    return {
        "shape": error_map.shape,
        "rowStep": error_map.row_step,
        "columnStep": error_map.column_step,
        "cells": [" ".join(f"{cell:.2g}" for cell in line) for line in error_map.cells],
    }


def _js_number(value: float | None) -> str | None:
    """Return a number as text that JavaScript's `Number` reads, since JSON has no infinity."""
    return None if value is None else repr(float(value)).replace("inf", "Infinity")

"""What the page says of a run, its tables and its findings, as JSON. The words are the terminal's."""

from collections.abc import Sequence
from typing import Any

from msprobe.comparison.results import Cause, Course, ErrorMap, Finding, Summary, Table, Verdict
from msprobe.diagnosis.findings.rank_groups import describe_places
from msprobe.dump.model import Value
from msprobe.report.call_trees import TreeView
from msprobe.report.page.packed_rows import describe_content, describe_statistics
from msprobe.report.result_names import table_label
from msprobe.report.summary_text import ADVICE, advice_for, coverage_text, evidence_text, headline, rank_group_text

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
        "layouts": summary.layouts,
        "ranks": [
            {"text": rank_group_text(group), "verdict": group.verdict, "isOdd": group.is_odd}
            for group in summary.rank_groups
        ],
        "notes": [*summary.controls, *summary.notes],
        "repeatability": summary.repeatability,
        "nextSteps": summary.next_steps,
        "advice": ADVICE | {finding.kind: advice_for(finding) for finding in summary.findings},
        "hasBench": summary.has_bench,
        "comparesValues": summary.has_bench,
        "nonfinite": [],
        "course": summary.course and _course_facts(summary.course, summary.findings),
    }


def _course_facts(course: Course, findings: Sequence[Finding]) -> Facts | None:
    """Describe the curves, and the first step of each finding. Return None if there is nothing to draw."""
    if len(course.steps) < 2 or not (course.losses or course.curves or course.layers):
        return None
    first_steps: dict[int | None, int] = {}
    for finding in findings:
        if finding.step is not None:
            first_steps[finding.number] = min(finding.step, first_steps.get(finding.number, finding.step))
    return {
        "steps": course.steps,
        "losses": _series_facts(course.losses, digits=7),
        "curves": _series_facts(course.curves, digits=3),
        "layers": _series_facts(course.layers, digits=3),
        "measure": course.measure,
        "marks": [{"number": number, "step": step} for number, step in first_steps.items()],
    }


def _series_facts(series: dict[str, list[float]], digits: int) -> list[tuple[str, str]]:
    """Return pairs of a name and its numbers as text. In an object, JavaScript would sort names such as `0` first."""
    return [
        (name, " ".join(f"{value:.{digits}g}" for value in values).replace("inf", "Infinity"))
        for name, values in series.items()
    ]


def tree_view_facts(view: TreeView, summary: Summary) -> Facts:
    """Return what `graph_visualize` says in place of some of the `run_facts`."""
    verdict, text = view.heading(summary)
    facts = {
        "verdict": verdict,
        "headline": text,
        "hasBench": view.has_bench,
        "comparesValues": view.compares_values,
        "nonfinite": view.nonfinite_origins(),
    }
    return facts if view.compares_values else facts | {"coverage": "", "ranks": []}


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
        "hasEdges": table.has_edges,
        "callCount": len(table.calls) + len(table.bench_only_calls),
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
    statistics = describe_statistics(value)
    return [describe_content(value.content), *(statistics.split(",") if statistics else ())]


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

"""Gathers a run table by table, and writes the page with its style, scripts and data inside."""

import html
import json
from pathlib import Path
from string import Template
from typing import NamedTuple

from msprobe import __version__
from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Cause, Finding, Summary, Table, Verdict
from msprobe.dump.model import Format
from msprobe.report.call_trees import TreeView
from msprobe.report.page.assets import page_head, read_asset
from msprobe.report.page.facts import Facts, evidence_facts, finding_facts, run_facts, table_facts, tree_view_facts
from msprobe.report.page.packed_rows import Numbering, pack_rows, packed_size
from msprobe.report.summary_text import as_text, screen

# They become one module, in this order.
_SCRIPTS = (
    *("elements", "line_list", "rows", "error_map", "findings", "overview", "chart", "tree", "search", "table"),
    *("call_nodes", "input_path", "call_detail", "call_trees", "course", "main"),
)
MAX_ROWS = 1_000_000  # some 15 MB of page
MAX_TABLES = 128


class _Kept(NamedTuple):
    priority: tuple[int, ...]  # the lowest is dropped last
    number: int
    row_count: int
    packed: str


class PageTable(NamedTuple):
    """What the page needs of a table."""

    place: Place
    facts: Facts
    priority: tuple[int, ...]
    row_count: int
    packed: str

    @classmethod
    def of(cls, table: Table, with_statistics: bool = False) -> "PageTable":
        rows = pack_rows(table, with_statistics)
        return cls(table.place, table_facts(table, ""), _priority(table), packed_size(table), rows)


class Page:
    def __init__(self, view: TreeView | None = None) -> None:
        """With a `view`, the page is that of `graph_visualize`, and also holds each tensor's statistics."""
        self._view = view
        self._tables: list[Facts] = []
        self._kept: list[_Kept] = []
        self._numbers: dict[Place, int] = {}

    def add_table(self, table: Table, file: str) -> None:
        """Add a table to the page. `file` names the spreadsheet that holds the same rows, if one does."""
        self.add(PageTable.of(table, self._view is not None), file)

    def add(self, table: PageTable, file: str) -> None:
        number = self._numbers[_table_key(table.place)] = len(self._tables)
        nonfinite = self._view.nonfinite_calls(table.place) if self._view else []
        self._tables.append(table.facts | {"file": file, "nonfinite": nonfinite})
        self._keep_rows(_Kept(table.priority, number, table.row_count, table.packed))

    def write(self, path: Path, summary: Summary) -> None:
        view = self._view
        lines = (view.lines if view else screen)(summary, [], len(self._tables) > 1)
        run: Facts = run_facts(summary) | {
            **(tree_view_facts(view, summary) if view else {}),
            "version": __version__,
            **self._findings(summary),
            "tables": self._tables,
            "maxRows": MAX_ROWS,
            "maxTables": MAX_TABLES,
        }
        page = Template(read_asset("page.html")).substitute(
            plain=html.escape(as_text(lines)),
            run=json.dumps(run, allow_nan=False).replace("<", "\\u003c"),  # a name must not close the script
            script="\n".join(read_asset(f"{name}.js") for name in _SCRIPTS),
        )
        with path.open("w", encoding="utf-8") as file:
            file.write(page_head(": ".join(filter(None, (run["verdict"], run["headline"]))), has_scripts=True) + page)
            for _, number, _, packed in self._kept:
                file.write(f'<script type="text/plain" id="packed-{number}">{packed}</script>\n')

    def _keep_rows(self, offered: _Kept) -> None:
        """Keep the rows if a browser has room, dropping tables that matter less. The first stays whatever its size."""
        kept: list[_Kept] = []
        room = MAX_ROWS
        for entry in sorted([*self._kept, offered])[:MAX_TABLES]:
            room -= entry.row_count
            if kept and room < 0:
                break
            kept.append(entry)
        self._kept = kept

    def _findings(self, summary: Summary) -> Facts:
        """Describe one finding for each number, and list the stacks, which many findings share."""
        by_number: dict[int | None, tuple[Cause, list[Finding]]] = {}
        for finding, cause in zip(summary.findings, summary.suspects, strict=True):
            by_number.setdefault(finding.number, (cause, []))[1].append(finding)
        stacks: Numbering[tuple[str, ...]] = Numbering()
        findings = [
            finding_facts(alike)
            | evidence_facts(cause)
            | {"table": self._numbers[_table_key(cause.place)], "cause": cause.number, "stack": stacks[cause.stack]}
            for cause, alike in by_number.values()
        ]
        return {"findings": findings, "stacks": [[" ".join(frame.split()) for frame in stack] for stack in stacks]}


def _table_key(place: Place) -> Place:
    """The table of a monitored run holds the causes of all its steps."""
    return place._replace(step=None) if place.format is Format.CURVES else place


def _priority(table: Table) -> tuple[int, ...]:
    """Return a sort key: tables in which an error began, the earliest first; then those that fail, warn and pass."""
    positions = [cause.position for cause in table.causes if cause.verdict is Verdict.ERROR]
    if positions:
        return 0, table.place.step or 0, min(positions)
    return (len(Verdict) - list(Verdict).index(table.summary.verdict),)

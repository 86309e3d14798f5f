"""Gathers a run table by table, and writes the page with its style, scripts and data inside."""

import html
import json
from pathlib import Path
from string import Template

from msprobe import __version__
from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Cause, Finding, Summary, Table
from msprobe.report.page import embedded_tables
from msprobe.report.page.assets import page_head, read_asset
from msprobe.report.page.facts import Facts, evidence_facts, finding_facts, run_facts, table_facts
from msprobe.report.page.packed_rows import Numbering
from msprobe.report.summary_text import as_text, screen

# They become one module, in this order.
_SCRIPTS = ("elements", "rows", "error_map", "findings", "overview", "chart", "tree", "search", "table", "main")


class Page:
    def __init__(self) -> None:
        self._tables: list[Facts] = []
        self._embedded = embedded_tables.EmbeddedTables()
        self._numbers: dict[Place, int] = {}

    def add_table(self, table: Table, file: str) -> None:
        """Add a table to the page. `file` names the spreadsheet that holds the same rows."""
        number = self._numbers[table.place] = len(self._tables)
        self._tables.append(table_facts(table, file))
        self._embedded.offer(number, table)

    def write(self, path: Path, summary: Summary) -> None:
        run = run_facts(summary) | {
            "version": __version__,
            **self._findings(summary),
            "tables": self._tables,
            "maxRows": embedded_tables.MAX_ROWS,
            "maxTables": embedded_tables.MAX_TABLES,
        }
        page = Template(read_asset("page.html")).substitute(
            plain=html.escape(as_text(screen(summary, [], len(self._tables) > 1))),
            run=json.dumps(run, allow_nan=False).replace("<", "\\u003c"),  # a name must not close the script
            script="\n".join(read_asset(f"{name}.js") for name in _SCRIPTS),
        )
        with path.open("w", encoding="utf-8") as file:
            file.write(page_head(f"{summary.verdict}: {run['headline']}", has_scripts=True) + page)
            for number, packed in self._embedded.packed_by_number().items():
                file.write(f'<script type="text/plain" id="packed-{number}">{packed}</script>\n')

    def _findings(self, summary: Summary) -> Facts:
        """Describe one finding for each number, and list the stacks, which many findings share."""
        by_number: dict[int | None, tuple[Cause, list[Finding]]] = {}
        for finding, cause in zip(summary.findings, summary.suspects, strict=True):
            by_number.setdefault(finding.number, (cause, []))[1].append(finding)
        stacks: Numbering[tuple[str, ...]] = Numbering()
        findings = [
            finding_facts(alike)
            | evidence_facts(cause)
            | {"table": self._numbers[cause.place], "cause": cause.number, "stack": stacks[cause.stack]}
            for cause, alike in by_number.values()
        ]
        return {"findings": findings, "stacks": [[" ".join(frame.split()) for frame in stack] for stack in stacks]}

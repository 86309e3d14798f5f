"""Gathers a run table by table, and writes the page with its style, scripts and data inside."""

import html
import json
from collections import defaultdict
from pathlib import Path
from string import Template

from msprobe import __version__
from msprobe.comparison.results import Cause, Finding, Summary, Table
from msprobe.report.page import shelf
from msprobe.report.page.facts import Facts, evidence_facts, finding_facts, run_facts, table_facts
from msprobe.report.page.packed_rows import Numbering, pack_rows
from msprobe.report.story import as_text, screen

_ASSETS = Path(__file__).parent
# They become one module, in this order.
_SCRIPTS = ("elements", "rows", "error_map", "findings", "overview", "chart", "tree", "table", "main")


class Page:
    def __init__(self) -> None:
        self._tables: list[Facts] = []
        self._shelf = shelf.Shelf()
        self._cause_numbers: Numbering[Cause | None] = Numbering({None: 0})
        self._causes: defaultdict[tuple[object, ...], list[tuple[int, Cause]]] = defaultdict(list)

    def add_table(self, table: Table, file: str) -> None:
        """`file` holds the same rows as a spreadsheet."""
        number = len(self._tables)
        self._tables.append(table_facts(table, file))
        self._shelf.offer(number, table, lambda: pack_rows(table, self._cause_numbers))
        for cause in table.causes:
            key = cause.place.step or 0, cause.place.rank or 0, cause.call.name, cause.row.target.name
            self._causes[key].append((number, cause))

    def write(self, path: Path, summary: Summary) -> None:
        run = run_facts(summary) | {
            "version": __version__,
            "findings": [self._finding(finding) for finding in summary.findings],
            "tables": self._tables,
            "maxRows": shelf.MAX_ROWS,
            "maxTables": shelf.MAX_TABLES,
        }
        page = Template(_read("page.html")).substitute(
            title=html.escape(f"{summary.verdict}: {run['headline']}"),
            style=_read("page.css"),
            plain=html.escape(as_text(screen(summary, [], len(self._tables) > 1, None))),
            run=json.dumps(run, allow_nan=False).replace("<", "\\u003c"),  # a name must not close the script
            script="\n".join(_read(f"{name}.js") for name in _SCRIPTS),
        )
        with path.open("w", encoding="utf-8") as file:
            file.write(page)
            for number, packed in self._shelf.packed_by_number().items():
                file.write(f'<script type="text/plain" id="packed-{number}">{packed}</script>\n')

    def _finding(self, finding: Finding) -> Facts:
        facts = finding_facts(finding)
        # A list, because the tables of graph mode and of debug.json share their step and rank with others.
        if alike := self._causes[finding.step, finding.rank, finding.call, finding.row]:
            number, cause = alike.pop(0)
            facts |= evidence_facts(cause) | {"table": number, "cause": self._cause_numbers[cause]}
        return facts


def _read(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")

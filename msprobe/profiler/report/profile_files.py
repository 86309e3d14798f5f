"""A profile report as Excel, CSV, JSON and HTML."""

import json
from pathlib import Path

from msprobe.core.files.output import ResultFolder
from msprobe.formats.tables.cell_types import Cell
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.formats.tables.xlsx_writer import Look, Workbook
from msprobe.profiler.report.profile_document import Document, Section, Unit, Value
from msprobe.profiler.report.profile_page import render_page

SCHEMA = 1
_DIGITS = 4  # the finest that a profiler writes


def write_files(document: Document, output: Path) -> list[Path]:
    stem, first = document.stem, document.data[0]
    gaps = [["(incomplete)", text, *[""] * (len(first.columns) - 2)] for text in document.incomplete]
    with ResultFolder(output) as folder:
        _write_workbook(folder.stage(stem, "xlsx"), document)
        folder.write(stem, "csv", csv_text([column.heading for column in first.columns], [*_cells(first), *gaps]))
        folder.write(stem, "json", json.dumps(_as_json(document), indent=1, allow_nan=False) + "\n")
        folder.write(stem, "html", render_page(document))
    return folder.files


def _write_workbook(path: Path, document: Document) -> None:
    with Workbook(path) as workbook:
        for section in document.data:
            header = tuple(column.heading for column in section.columns)
            widths = [len(heading) + 8 for heading in header]
            if section.columns[0].unit is Unit.TEXT:
                widths[0] = 48
            rows = [(Look.PLAIN, row) for row in _cells(section)]
            workbook.add_table(header, rows, len(rows), widths, section.key.replace("_", " ").capitalize())
        lines = [("Result", document.headline), *document.labelled_lines]
        workbook.add_text([(Look.PLAIN, line) for line in lines], (16, 140), "Summary")


def _as_json(document: Document) -> dict[str, object]:
    tables = {
        section.key: [
            {column.key: _rounded(value) for column, value in zip(section.columns, row, strict=True)}
            for row in section.rows
        ]
        for section in document.data
    }
    return {"schema": SCHEMA, "incomplete": document.incomplete, "notes": document.notes, **document.extra, **tables}


def _cells(section: Section) -> list[tuple[Cell, ...]]:
    return [tuple("" if (cell := _rounded(value)) is None else cell for value in row) for row in section.rows]


def _rounded(value: Value) -> Value:
    return round(value, _DIGITS) if isinstance(value, float) else value

"""A profile report as Excel, CSV, JSON and HTML."""

import json
from html import escape
from pathlib import Path

from msprobe import __version__
from msprobe.core.files.output import ResultFolder
from msprobe.formats.tables.cell_types import Cell
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.formats.tables.xlsx_writer import Look, Workbook
from msprobe.profiler.report.profile_document import Document, Section, Unit, Value
from msprobe.report.page.assets import page_head

SCHEMA = 1
_DIGITS = 4  # the finest that a profiler writes
_OPEN_ROWS, _MAX_ROWS = 20, 2000


def write_files(document: Document, output: Path) -> list[Path]:
    stem, first = document.stem, document.data[0]
    gaps = [["(incomplete)", text, *[""] * (len(first.columns) - 2)] for text in document.incomplete]
    with ResultFolder(output) as folder:
        _write_workbook(folder.stage(stem, "xlsx"), document)
        folder.write(stem, "csv", csv_text([column.heading for column in first.columns], [*_cells(first), *gaps]))
        folder.write(stem, "json", json.dumps(_as_json(document), indent=1, allow_nan=False) + "\n")
        folder.write(stem, "html", _render_page(document))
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


def _render_page(document: Document) -> str:
    """Return the report in the style of the comparison's page. Its charts need no scripts."""
    head = page_head(document.headline, Path(__file__).with_name("profile.css").read_text(encoding="utf-8"))
    badge = "incomplete" if document.incomplete else document.stem.removeprefix("profile_")
    heading = f'<span class="badge {document.tone}">{badge}</span><h1>{escape(document.headline)}</h1>'
    facts = "".join(f"<dt>{escape(label)}</dt><dd>{escape(text)}</dd>" for label, text in document.labelled_lines)
    sections = "\n".join(map(_render_section, document.shown))
    return (
        f'{head}<main>\n  <header id="verdict">{heading}<dl>{facts}</dl></header>\n{sections}\n'
        f'  <footer><p class="hint">msprobe {__version__}</p></footer>\n</main>\n</body>\n</html>\n'
    )


def _render_section(section: Section) -> str:
    drawn = [index for index, column in enumerate(section.columns) if column.key in section.bars]
    lengths = [[_bar_length(row[index]) for index in drawn] for row in section.rows[:_MAX_ROWS]]
    longest = max((sum(parts) if section.is_stacked else max(parts, default=0) for parts in lengths), default=0)
    titles = [section.columns[index].title for index in drawn]
    legend = "".join(f'<span class="key"><i class="series{n}"></i>{title}</span>' for n, title in enumerate(titles))
    kinds = ["text" if column.unit is Unit.TEXT else "amount" for column in section.columns]
    head = "".join(f'<th class="{kind}">{c.title}</th>' for kind, c in zip(kinds, section.columns, strict=True))
    if longest:
        head += f"<th>{legend if len(drawn) > 1 else ''}</th>"

    def line(texts: list[str], parts: list[float]) -> str:
        cells = "".join(f'<td class="{kind}">{escape(text)}</td>' for kind, text in zip(kinds, texts, strict=True))
        widths = (100 * part / (longest or 1) for part in parts)
        bars = "".join(f'<i class="series{n}" style="width:{width:.2f}%"></i>' for n, width in enumerate(widths))
        chart = f'<td class="drawing"><div class="{"stacked" if section.is_stacked else "paired"}">{bars}</div></td>'
        return f"<tr>{cells}{chart if longest else ''}</tr>"

    lines = list(map(line, section.spell_rows(_MAX_ROWS), lengths))
    rest, more = lines[_OPEN_ROWS:], ""
    if rest:
        left_out = f"; the workbook has all {len(section.rows):,}" if len(section.rows) > _MAX_ROWS else ""
        more = f'<label class="more"><input type="checkbox"> show {len(rest):,} more{left_out}</label>'
    bodies = f'<tbody>{"".join(lines[:_OPEN_ROWS])}</tbody><tbody class="rest">{"".join(rest)}</tbody>'
    table = f"<div><table><thead><tr>{head}</tr></thead>{bodies}</table></div>"
    return f'<section class="card profile" id="{section.key}"><h2>{section.title}</h2>{table}{more}</section>'


def _bar_length(value: Value) -> float:
    return max(value, 0) if isinstance(value, int | float) else 0

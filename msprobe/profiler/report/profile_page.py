"""A profile report as one HTML file, in the style of the comparison's. Its charts need no scripts."""

from html import escape
from pathlib import Path

from msprobe import __version__
from msprobe.profiler.report.profile_document import Document, Section, Unit, Value
from msprobe.report.page.assets import page_head

_OPEN_ROWS, _MAX_ROWS = 20, 2000


def render_page(document: Document) -> str:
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

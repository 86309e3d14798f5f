"""A comparison's summary as HTML, for a notebook's cell. It has no script, and suits light and dark themes."""

from collections.abc import Iterable
from html import escape

from msprobe.comparison.results import Verdict
from msprobe.core.text import printable
from msprobe.report.summary_text import Line

_COLOURS = {Verdict.PASS: "#1a7f37", Verdict.WARNING: "#9a6700", Verdict.ERROR: "#cf222e"}
# Notebooks align a table's cells to the right, and stripe its rows.
_CELL = "text-align:left;vertical-align:top;padding:3px 10px;border:0"
_CODE = "font-family:monospace"


def as_html(lines: Iterable[Line]) -> str:
    """Return a table with a row for each label, which holds the lines up to the next label."""
    groups: list[list[Line]] = []
    for line in lines:
        if line.label or not groups:
            groups.append([])
        groups[-1].append(line)
    # The two classes keep Jupyter from reading the text between two dollar signs as mathematics.
    table = '<table class="tex2jax_ignore mathjax_ignore" style="border-collapse:collapse;margin:0;color:inherit">'
    return f"{table}{''.join(map(_row, groups))}</table>"


def _row(lines: list[Line]) -> str:
    tone = lines[0].tone
    edge = f"border-left:4px solid {_COLOURS[tone] if tone else 'transparent'}"
    label = f'<th style="{_CELL};{edge};white-space:nowrap">{escape(lines[0].label)}</th>'
    texts = "".join(f'<div style="{_style(line)}">{escape(printable(line.text))}</div>' for line in lines)
    row = '<tr style="background:none;border-top:1px solid #8884">'
    return f'{row}{label}<td style="{_CELL};overflow-wrap:anywhere">{texts}</td></tr>'


def _style(line: Line) -> str:
    if line.label == "Suspect":
        return f"{_CODE};font-weight:bold"
    return "font-weight:bold" if line.label == "Verdict" else _CODE if line.is_path else ""

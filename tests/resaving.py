"""The ways in which people and spreadsheet programs save a table again."""

import csv
import io
import re


def load(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def as_bytes(rows, encoding="utf-8", **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode(encoding)


def _with_commas(rows):
    return [[c.replace(".", ",") if re.fullmatch(r"-?[0-9]+\.[0-9]+(e.*)?", c) else c for c in row] for row in rows]


def _even(rows):
    """A spreadsheet program gives each row as many cells as the longest."""
    return [row + [""] * (max(map(len, rows)) - len(row)) for row in rows]


FORMS = {
    "semicolons": lambda rows: as_bytes(rows, delimiter=";"),
    "tabs in UTF-16": lambda rows: as_bytes(rows, "utf-16", delimiter="\t"),
    "BOM and quotes": lambda rows: as_bytes(rows, "utf-8-sig", quoting=csv.QUOTE_ALL),
    "sep line": lambda rows: b"sep=;\r\n" + as_bytes(rows, delimiter=";"),
    "title": lambda rows: as_bytes(_even([["My run; second try", "2026"], [], *rows])),
    "empty rows": lambda rows: as_bytes([*rows[:2], [], ["", " ", ""], *rows[2:], [""] * len(rows[0])]),
    "moved columns": lambda rows: as_bytes([row[::-1] for row in _even(rows)]),
    "own column": lambda rows: as_bytes([["Checked by" if row is rows[0] else "me", *row] for row in rows]),
    "other titles": lambda rows: as_bytes([[f" {title.swapcase()} " for title in rows[0]], *rows[1:]]),
    "decimal commas": lambda rows: as_bytes(_with_commas(rows), delimiter=";"),
}


def save_again(path, form):
    path.write_bytes(FORMS[form](load(path)))
    return path

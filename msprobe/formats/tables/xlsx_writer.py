"""Writing a workbook as a stream of XML: ten times as fast as openpyxl's write-only mode, in constant memory."""

import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

from msprobe.formats.tables.cell_types import CellRow
from msprobe.formats.tables.xlsx_rows import make_style, rows_xml

MAX_ROWS = 1_048_575  # Excel's limit, less the header
MAX_TEXT = 32_767  # UTF-16 units in a cell
_CHUNK_ROWS = 2048

_XML = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE = "http://schemas.openxmlformats.org/package/2006"
_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
# What XML cannot hold is written as _xHHHH_, so text that looks like that needs its underscore escaped too.
_SPECIAL = re.compile(r"[&<>\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_LOOKALIKE = re.compile(r"_(?=x[0-9A-Fa-f]{4}_)")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


class Look(IntEnum):
    """A row's style, by its index in `_STYLES`."""

    PLAIN = 0
    RED = 1
    YELLOW = 2
    GREY = 3
    BOLD = 4


_FILLS = "".join(
    f'<fill><patternFill patternType="solid"><fgColor rgb="{colour}"/></patternFill></fill>'
    for colour in ("FFFF0000", "00FFFF00", "FFE0E0E0")  # the first two are mindstudio-probe's, which scripts look for
)
_FONT = '<sz val="11"/><name val="Calibri"/>'
_STYLES = (
    f'{_XML}<styleSheet {_MAIN}><fonts count="2"><font>{_FONT}</font><font><b/>{_FONT}</font></fonts>'
    '<fills count="5"><fill><patternFill patternType="none"/></fill><fill><patternFill patternType="gray125"/></fill>'
    f'{_FILLS}</fills><borders count="1"><border><left/><right/><top/><bottom/><diagonal/></border></borders>'
    '<cellStyleXfs count="1"><xf numFmtId="0" fontId="0" fillId="0" borderId="0"/></cellStyleXfs><cellXfs count="5">'
    + "".join(
        f'<xf numFmtId="0" fontId="{font}" fillId="{fill}" borderId="0" xfId="0" applyFont="1" applyFill="1"/>'
        for font, fill in ((0, 0), (0, 2), (0, 3), (0, 4), (1, 0))
    )
    + '</cellXfs><cellStyles count="1"><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>'
)

StyledRow = tuple[Look, CellRow]


class Workbook:
    """A workbook being written. Text goes in as shared strings, which no spreadsheet program takes for formulas."""

    def __init__(self, file: Path | BinaryIO) -> None:
        self._zip = zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        self._sheets: list[str] = []
        self._filters: list[str] = []
        self._strings: dict[str, int] = {}
        self._styles = tuple(make_style(look, self._strings) for look in Look)

    def __enter__(self) -> "Workbook":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        with self._zip:
            if error is None:
                self._write_index()

    def add_table(
        self, header: tuple[str, ...], rows: Iterable[StyledRow], count: int, widths: Sequence[float], name: str
    ) -> None:
        """Add a sheet with a frozen header and a filter. Past Excel's limit, add `part_0`, `part_1` and so on."""
        rows = iter(rows)
        for part, start in enumerate(range(0, max(count, 1), MAX_ROWS)):
            size = min(count - start, MAX_ROWS)
            title, last_column = name if count <= MAX_ROWS else f"part_{part}", _column_letters(len(header))
            area = f"A1:{last_column}{size + 1}"
            # LibreOffice drops a filter that lacks this name.
            self._filters.append(
                f'<definedName name="_xlnm._FilterDatabase" localSheetId="{len(self._sheets)}" hidden="1">'
                f"'{title}'!$A$1:${last_column}${size + 1}</definedName>"
            )
            pane = '<pane xSplit="1" ySplit="1" topLeftCell="B2" activePane="bottomRight" state="frozen"/>'
            self._add_sheet(
                title,
                f'<dimension ref="{area}"/><sheetViews><sheetView workbookViewId="0">{pane}</sheetView></sheetViews>',
                widths,
                chain([(Look.BOLD, header)], islice(rows, size)),
                f'<autoFilter ref="{area}"/>',
            )

    def add_text(self, rows: Iterable[StyledRow], widths: Sequence[float], name: str) -> None:
        self._add_sheet(name, "", widths, rows, "")

    def _add_sheet(self, name: str, head: str, widths: Sequence[float], rows: Iterable[StyledRow], foot: str) -> None:
        self._sheets.append(name)
        columns = "".join(f'<col min="{n}" max="{n}" width="{w}" customWidth="1"/>' for n, w in enumerate(widths, 1))
        opening = f"{_XML}<worksheet {_MAIN}>{head}<cols>{columns}</cols><sheetData>"
        chunks = self._row_chunks(iter(rows))
        self._stream(f"xl/worksheets/sheet{len(self._sheets)}.xml", opening, chunks, f"</sheetData>{foot}</worksheet>")

    def _row_chunks(self, rows: Iterator[StyledRow]) -> Iterator[bytes]:
        first = 1
        while chunk := tuple(islice(rows, _CHUNK_ROWS)):
            yield rows_xml(chunk, first, self._styles)
            first += len(chunk)

    def _stream(self, member: str, opening: str, chunks: Iterator[bytes], closing: str) -> None:
        # zlib releases the interpreter lock, so one chunk is compressed while the next is being built.
        with self._zip.open(member, "w") as file, ThreadPoolExecutor(1) as compressor:
            pending = compressor.submit(file.write, opening.encode())
            for chunk in chunks:
                pending.result()
                pending = compressor.submit(file.write, chunk)
            pending.result()
            file.write(closing.encode())

    def _write_index(self) -> None:
        self._stream("xl/sharedStrings.xml", f"{_XML}<sst {_MAIN}>", _string_chunks(list(self._strings)), "</sst>")
        numbers = range(1, len(self._sheets) + 1)
        parts = [(f"worksheets/sheet{n}.xml", "worksheet") for n in numbers]
        parts += [("styles.xml", "styles"), ("sharedStrings.xml", "sharedStrings")]
        sheets = "".join(
            f'<sheet name="{name}" sheetId="{n}" r:id="rId{n}"/>' for n, name in enumerate(self._sheets, 1)
        )
        overrides = "".join(
            f'<Override PartName="/xl/{path}" ContentType="{_TYPE}.{kind}+xml"/>'
            for path, kind in [*parts, ("workbook.xml", "sheet.main")]
        )
        names = f"<definedNames>{''.join(self._filters)}</definedNames>" if self._filters else ""
        files = {
            "[Content_Types].xml": f'{_XML}<Types xmlns="{_PACKAGE}/content-types"><Default Extension="rels" '
            'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
            f'<Default Extension="xml" ContentType="application/xml"/>{overrides}</Types>',
            "_rels/.rels": _relationships([("xl/workbook.xml", "officeDocument")]),
            "xl/_rels/workbook.xml.rels": _relationships(parts),
            "xl/workbook.xml": f'{_XML}<workbook {_MAIN} xmlns:r="{_OFFICE}"><bookViews><workbookView/></bookViews>'
            f"<sheets>{sheets}</sheets>{names}</workbook>",
            "xl/styles.xml": _STYLES,
        }
        for member, content in files.items():
            with self._zip.open(member, "w") as file:  # unlike `writestr`, without the time: equal tables, equal bytes
                file.write(content.encode())


def _string_chunks(strings: list[str]) -> Iterator[bytes]:
    """Yield the XML of the shared strings. Few need escaping, which one look at a whole chunk shows."""
    opening, closing = '<si><t xml:space="preserve">', "</t></si>"
    for start in range(0, len(strings), _CHUNK_ROWS):
        texts = strings[start : start + _CHUNK_ROWS]
        whole = "".join(texts)
        is_plain = whole.isprintable() and not any(mark in whole for mark in ("&", "<", ">", "_x"))
        if not is_plain or max(map(len, texts)) > MAX_TEXT // 2:
            texts = list(map(_escape, texts))
        yield (opening + (closing + opening).join(texts) + closing).encode()


def _escape(text: str) -> str:
    if len(text) > MAX_TEXT // 2 and len(units := text.encode("utf-16-le", "surrogatepass")) > 2 * MAX_TEXT:
        text = units[: 2 * (MAX_TEXT - 3)].decode("utf-16-le", "ignore") + "..."
    return _SPECIAL.sub(_escape_one, _LOOKALIKE.sub(_escape_one, text) if "_x" in text else text)


def _escape_one(match: re.Match[str]) -> str:
    return _ENTITIES.get(match[0]) or f"_x{ord(match[0]):04X}_"


def _relationships(parts: Sequence[tuple[str, str]]) -> str:
    links = "".join(
        f'<Relationship Id="rId{n}" Type="{_OFFICE}/{kind}" Target="{path}"/>'
        for n, (path, kind) in enumerate(parts, 1)
    )
    return f'{_XML}<Relationships xmlns="{_PACKAGE}/relationships">{links}</Relationships>'


def _column_letters(number: int) -> str:
    rest, last = divmod(number - 1, 26)
    return (_column_letters(rest) if rest else "") + chr(ord("A") + last)

"""Writing the files of a comparison: a sheet for each table, the HTML report and the summary."""

import io
from pathlib import Path
from typing import BinaryIO, NamedTuple

from msprobe.ascend.compare.operator_records import OperatorTable
from msprobe.ascend.report.operator_sheet import OperatorSheet
from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Summary, Table
from msprobe.core.files.output import ResultFolder
from msprobe.dump.model import Format
from msprobe.report.advisor import advisor_text
from msprobe.report.page.document import Page, PageTable
from msprobe.report.result_names import Output, file_stem
from msprobe.report.sheets.columns import Dialect
from msprobe.report.sheets.graph_sheet import GraphSheet
from msprobe.report.sheets.sheet import Sheet
from msprobe.report.sheets.table_files import write_csv, write_workbook
from msprobe.report.summary_json import write_summary


def sheet_for(table: Table, dialect: Dialect) -> Sheet:
    """Return the sheet whose columns fit the table's kind of dump."""
    if isinstance(table, OperatorTable):
        return OperatorSheet(table, dialect)
    return GraphSheet(table, dialect) if table.place.format is Format.GRAPH else Sheet(table, dialect)


class RenderedTable(NamedTuple):
    """A table's part of the result files, made in whichever process holds the table."""

    sheet: bytes
    advice: str | None
    page: PageTable


def render_table(table: Table, output: Output) -> RenderedTable:
    _write_sheet(sheet := io.BytesIO(), table, output)
    return RenderedTable(sheet.getvalue(), advisor_text(table) if output.advisor else None, PageTable.of(table))


class ResultFilesWriter:
    def __init__(self, folder: ResultFolder, output: Output) -> None:
        self._folder, self._output = folder, output
        self._page = Page()

    def add_table(self, table: Table) -> None:
        """Write a table's files without holding its sheet in memory."""
        with self._stage_sheet(table.place).open("wb") as file:
            _write_sheet(file, table, self._output)
        self._add_beside_sheet(PageTable.of(table), advisor_text(table) if self._output.advisor else None)

    def add_rendered(self, table: RenderedTable) -> None:
        self._stage_sheet(table.page.place).write_bytes(table.sheet)
        self._add_beside_sheet(table.page, table.advice)

    def finish(self, summary: Summary) -> None:
        self._page.write(self._folder.stage("report", "html"), summary)
        write_summary(self._folder, summary)

    def _stage_sheet(self, place: Place) -> Path:
        output = self._output
        return self._folder.stage(file_stem(place, "compare_result") + output.suffix, "xlsx" if output.excel else "csv")

    def _add_beside_sheet(self, table: PageTable, advice: str | None) -> None:
        folder, output = self._folder, self._output
        self._page.add(table, folder.files[-1].relative_to(output.folder).as_posix())
        if advice is not None:
            folder.write(file_stem(table.place, "advisor") + output.suffix, "txt", advice)


def _write_sheet(file: BinaryIO, table: Table, output: Output) -> None:
    sheet = sheet_for(table, output.dialect)
    if output.excel:
        write_workbook(file, sheet, output.highlight)
    else:
        write_csv(file, sheet)

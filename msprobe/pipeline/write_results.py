"""Writing the files of a comparison: a sheet for each table, the HTML report and the summary."""

from pathlib import Path

from msprobe.ascend.compare.operator_records import OperatorTable
from msprobe.ascend.report.operator_sheet import OperatorSheet
from msprobe.comparison.results import Summary, Table
from msprobe.core.files.output import ResultFolder
from msprobe.dump.model import Format
from msprobe.report.advisor import write_advisor
from msprobe.report.page.document import Page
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


class ResultFilesWriter:
    def __init__(self, folder: ResultFolder, output: Output) -> None:
        self._folder, self._output = folder, output
        self.files: list[Path] = []
        self._page = Page()

    def add_table(self, table: Table) -> None:
        place, output = table.place, self._output
        sheet = sheet_for(table, output.dialect)
        stem = file_stem(place, "compare_result") + output.suffix
        if output.excel:
            write_workbook(self._stage(stem, "xlsx"), sheet, output.highlight)
        else:
            write_csv(self._stage(stem, "csv"), sheet)
        self._page.add_table(table, self.files[-1].relative_to(self._folder.folder).as_posix())
        if output.advisor:
            write_advisor(self._stage(file_stem(place, "advisor") + output.suffix, "txt"), table)

    def finish(self, summary: Summary) -> None:
        self._page.write(self._stage("report", "html"), summary)
        names = [file.relative_to(self._folder.folder).as_posix() for file in self.files]
        write_summary(self._stage("summary", "json"), summary, names)

    def _stage(self, stem: str, extension: str) -> Path:
        draft, final = self._folder.stage(stem, extension)
        self.files.append(final)
        return draft

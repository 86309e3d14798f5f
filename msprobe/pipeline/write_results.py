"""Writing the files of a comparison: a sheet for each table, the HTML report and the summary."""

from msprobe.ascend.compare.operator_records import OperatorTable
from msprobe.ascend.report.operator_sheet import OperatorSheet
from msprobe.comparison.results import Summary, Table
from msprobe.core.files.output import ResultFolder
from msprobe.dump.model import Format
from msprobe.report.advisor import advisor_text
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
        self._page = Page()

    def add_table(self, table: Table) -> None:
        place, folder, output = table.place, self._folder, self._output
        sheet = sheet_for(table, output.dialect)
        stem = file_stem(place, "compare_result") + output.suffix
        if output.excel:
            write_workbook(folder.stage(stem, "xlsx"), sheet, output.highlight)
        else:
            write_csv(folder.stage(stem, "csv"), sheet)
        self._page.add_table(table, folder.files[-1].relative_to(output.folder).as_posix())
        if output.advisor:
            folder.write(file_stem(place, "advisor") + output.suffix, "txt", advisor_text(table))

    def finish(self, summary: Summary) -> None:
        self._page.write(self._folder.stage("report", "html"), summary)
        write_summary(self._folder, summary)

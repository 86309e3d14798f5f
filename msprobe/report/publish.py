"""Which files a comparison writes, and under which names."""

from dataclasses import dataclass
from pathlib import Path

from msprobe.comparison.plan import Place
from msprobe.comparison.results import Summary, Table
from msprobe.core.output import ResultFolder
from msprobe.dump.model import Format
from msprobe.report.advisor import write_advisor
from msprobe.report.columns import Dialect
from msprobe.report.graph_sheet import sheet_for
from msprobe.report.page.document import Page
from msprobe.report.summary_json import write_summary
from msprobe.report.table_files import write_csv, write_workbook


@dataclass(frozen=True, slots=True)
class Output:
    folder: Path
    dialect: Dialect = Dialect.V26
    excel: bool = True  # or else CSV
    highlight: bool = True
    advisor: bool = False
    suffix: str = ""  # goes into each table's name, ahead of the time stamp


def file_stem(place: Place, kind: str) -> str:
    """A result file's path inside the output folder, up to its time stamp."""
    if place.format is Format.OPERATORS:
        return "_".join((*place.label, kind.removeprefix("compare_")))
    if place.format is Format.GRAPH and place.label:
        return f"{kind}_{place.rank or 0}_{place.step or 0}"
    subfolder, label = (f"{place.section}/{place.label[0]}/", place.label[1:]) if place.section else ("", place.label)
    return subfolder + "debug_" * place.is_debug + "_".join((kind, *label))


class Publisher:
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

"""Writing the one file of `graph_visualize`: the HTML report, with the statistics that a sheet would hold."""

from msprobe.comparison.results import Summary, Table
from msprobe.core.files.output import ResultFolder
from msprobe.report.call_trees import TreeView
from msprobe.report.page.document import Page
from msprobe.report.result_names import Output


class PageWriter:
    def __init__(self, folder: ResultFolder, _output: Output, view: TreeView) -> None:
        self._folder, self._page = folder, Page(view)

    def add_table(self, table: Table) -> None:
        self._page.add_table(table, "")

    def finish(self, summary: Summary) -> None:
        self._page.write(self._folder.stage("report", "html"), summary)

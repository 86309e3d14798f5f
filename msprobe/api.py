"""The public Python functions."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from msprobe.comparison.request import Request
from msprobe.comparison.results import Coverage, Finding, Table, Verdict
from msprobe.config.mappings import MappingSource, load_matching
from msprobe.config.policy import load_policy
from msprobe.core.files import PathLike, user_path
from msprobe.core.pool import DEFAULT_TIMEOUT
from msprobe.gate.review import PolicyReview
from msprobe.job import Outcome, run_job
from msprobe.report.publish import Output
from msprobe.report.story import as_text, screen

if TYPE_CHECKING:
    import pandas


class Comparison:
    """What `compare` found. Printed, it reads like the command's output."""

    def __init__(self, outcome: Outcome, tables: list[Table]) -> None:
        self._outcome, self._tables = outcome, tables

    @property
    def verdict(self) -> Verdict:
        """The worst of the run. It equals its word: `"pass"`, `"warning"` or `"error"`."""
        return self._outcome.summary.verdict

    @property
    def findings(self) -> list[Finding]:
        """The calls at fault, the likeliest first. Empty when the runs agree."""
        return list(self._outcome.summary.findings)

    @property
    def coverage(self) -> Coverage:
        return self._outcome.summary.coverage

    @property
    def incomplete(self) -> list[str]:
        """What should have been compared and could not be."""
        return list(self._outcome.summary.incomplete)

    @property
    def files(self) -> list[Path]:
        return list(self._outcome.files)

    def to_dataframe(self) -> "pandas.DataFrame":
        """The result table's rows and columns, for all ranks and steps, plus `Step` and `Rank`."""
        from msprobe.report.dataframe import to_dataframe

        return to_dataframe(self._tables)

    def __repr__(self) -> str:
        summary, table_count, files, _ = self._outcome
        return as_text(screen(summary, files, table_count > 1, None))


def compare(
    target: PathLike,
    bench: PathLike,
    output: PathLike | None = None,
    *,
    ranks: Collection[int] = (),
    steps: Collection[int] = (),
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    fuzzy_match: bool = False,
    api_mapping: MappingSource = None,
    cell_mapping: MappingSource = None,
    data_mapping: MappingSource = None,
    layer_mapping: MappingSource = None,
    policy: PathLike | None = None,
) -> Comparison:
    """Compare two dumps: files, rank folders, step folders or whole dump roots. Or two sets of loose tensors.

    With `output`, the command's result files are written into that folder. Empty `ranks` or `steps` mean all.
    A mapping is the path of a YAML file, or what that file would hold, and `policy` the path of one.
    Raises `UserError` for input that cannot be used.
    """
    matching = load_matching(fuzzy_match, api_mapping, cell_mapping, data_mapping, layer_mapping)
    request = Request(user_path(target), user_path(bench), ranks, steps, jobs=jobs, timeout=timeout, matching=matching)
    tables: list[Table] = []
    review = None if policy is None else PolicyReview(load_policy(user_path(policy)))
    outcome = run_job(request, None if output is None else Output(user_path(output)), tables.append, review=review)
    # Ranks that exchanged tensors come in the order in which their errors were traced.
    return Comparison(outcome, sorted(tables, key=lambda table: (table.place.step or 0, table.place.rank or 0)))

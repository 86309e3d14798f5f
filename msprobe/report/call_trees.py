"""The outcome of `graph_visualize` in words, for the terminal and the page. It may have compared no values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Summary, Verdict
from msprobe.diagnosis.nonfinite.search_dump import Anomaly, OverflowReport
from msprobe.report.overflow_report import describe_place, verdict_and_headline
from msprobe.report.summary_text import Line, first_lines, headline, screen

_LISTED = 3


class Heading(NamedTuple):
    verdict: Verdict | None  # None where nothing was checked
    text: str


@dataclass(frozen=True, slots=True)
class TreeView:
    """What `graph_visualize` was asked to show."""

    has_bench: bool
    compares_values: bool
    overflows: Sequence[OverflowReport] = ()  # with -oc: the target's, and then the bench's

    def heading(self, summary: Summary) -> Heading:
        if self.compares_values:
            return Heading(summary.verdict, headline(summary))
        if self.overflows and not self.has_bench and (summary.findings or not summary.incomplete):
            return Heading(*verdict_and_headline(self.overflows[0]))
        if summary.incomplete:
            return Heading(Verdict.ERROR, "the trees are incomplete")
        if not self.has_bench:
            return Heading(None, "the calls of one dump, in which nothing was checked")
        calls = "not all calls have a partner" if summary.unmatched else "all calls have a partner"
        return Heading(Verdict.WARNING, f"{calls}; a structure dump holds no values to compare")

    def nonfinite_origins(self) -> list[str]:
        """Return a sentence for each call where NaN or an infinity begins, or for a side in which none does."""
        sentences = []
        for side, report in zip(("target", "bench"), self.overflows, strict=False):
            texts = list(map(_describe_anomaly, report.anomalies))
            if self.has_bench:
                texts = [*(texts or [verdict_and_headline(report)[1]]), *report.incomplete]
                texts = [f"in the {side}: {text}" for text in texts]
            sentences += texts
        return sentences

    def nonfinite_calls(self, place: Place) -> list[dict[str, str]]:
        """Return, for each side of one table, what begins in each such call."""
        return [
            {
                origin.call.name: str(origin.kinds)
                for file, origin, _ in report.anomalies
                if _is_in(place.step, file.step, place, "step") and _is_in(place.rank, file.rank, place, "rank")
            }
            for report in self.overflows
        ]

    def lines(self, summary: Summary, files: Sequence[Path], several_tables: bool) -> Iterator[Line]:
        origins = first_lines("NaN or inf", self.nonfinite_origins(), _LISTED)
        if self.compares_values:
            yield from screen(summary, [], several_tables)
            yield from origins
        else:
            verdict, text = self.heading(summary)
            yield Line("Verdict", f"{verdict}: {text}", verdict) if verdict else Line("Tree", text)
            yield from origins
            yield from first_lines("Incomplete", summary.incomplete, _LISTED, Verdict.ERROR)
            yield from first_lines("Unchecked", summary.unmatched, _LISTED, Verdict.WARNING)
            yield from first_lines("Note", summary.notes, _LISTED)
        yield from (Line("Files", str(file), is_path=True) for file in files)


def _describe_anomaly(anomaly: Anomaly) -> str:
    return f"{anomaly.origin.value.name} {anomaly.origin.describe()} ({describe_place(anomaly)})"


def _is_in(own: int | None, number: int | None, place: Place, kind: str) -> bool:
    """Say whether a step or rank belongs to a table. A label leaves out one that is alone, or was merged."""
    return (own or 0) == (number or 0) or not any(part.startswith(kind) for part in place.label)

"""The ranks of each step, grouped by the outcome of their tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msprobe.comparison.results import RankGroup, Table, Verdict
from msprobe.core.text import as_ranges

RankOutcome = tuple[int, str, Verdict]  # how near it is to the fault, from 0; its words; its verdict


class RankGroups:
    def __init__(self) -> None:
        self._outcomes: defaultdict[int, dict[int, RankOutcome]] = defaultdict(dict)  # by step and rank

    def add(self, table: Table) -> None:
        """Note a table's outcome. Where a rank has several in a step, the one nearest to a fault counts."""
        if (rank := table.place.rank) is not None:  # a step that one side lacks belongs to no rank
            by_rank, outcome = self._outcomes[table.place.step or 0], _outcome_of(table)
            by_rank[rank] = min(outcome, by_rank.get(rank, outcome))

    def groups(self) -> list[RankGroup]:
        """Return the groups, or none for a run of one rank. Steps in which the same ranks agree share a group."""
        steps: defaultdict[tuple[RankOutcome, tuple[int, ...], bool], list[int]] = defaultdict(list)
        for step, by_rank in sorted(self._outcomes.items()):
            sizes = Counter(by_rank.values())
            ranks = defaultdict(list)
            for rank, outcome in sorted(by_rank.items()):
                ranks[outcome].append(rank)
            most = max(sizes.values())
            for outcome in sorted(ranks, key=lambda outcome: (outcome[0], sizes[outcome])):
                is_odd = sizes[outcome] < most or (sizes[outcome] == 1 < len(sizes) and outcome[0] == 0)
                steps[outcome, tuple(ranks[outcome]), is_odd].append(step)
        if all(len(by_rank) == 1 for by_rank in self._outcomes.values()):
            return []
        return [
            RankGroup(tuple(own), ranks, outcome[2], outcome[1], is_odd)
            for (outcome, ranks, is_odd), own in steps.items()
        ]


def describe_places(places: Iterable[tuple[int, int]]) -> str:
    """Write pairs of a step and a rank as `steps 0-1, ranks 0-7; step 2, rank 3`."""
    ranks: defaultdict[int, list[int]] = defaultdict(list)
    for step, rank in sorted(set(places)):
        ranks[step].append(rank)
    steps: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for step, own in ranks.items():
        steps[tuple(own)].append(step)
    return "; ".join(
        f"{as_ranges('step', numbers, len(numbers))}, {as_ranges('rank', own, len(own))}"
        for own, numbers in steps.items()
    )


def _outcome_of(table: Table) -> RankOutcome:
    summary, here = table.summary, (table.place.step or 0, table.place.rank or 0)
    if own := next((finding for finding in summary.findings if (finding.step, finding.rank) == here), None):
        return 0, f"an error begins at {own.call} ({own.kind})", summary.verdict
    if summary.incomplete:
        return 1, "incomplete", summary.verdict
    if summary.findings:
        return 2, f"the error is inherited from {summary.findings[0].call}", summary.verdict
    words = {
        Verdict.ERROR: "some rows differ",
        Verdict.WARNING: "no fault, and not all is checked",
        Verdict.PASS: "pass",
    }
    return 3 + list(words).index(summary.verdict), words[summary.verdict], summary.verdict

"""The ranks of each step, grouped by the story that their tables tell."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msprobe.comparison.results import RankGroup, Table, Verdict
from msprobe.core.text import plural

Story = tuple[int, str, Verdict]  # how near it is to the fault, from 0; its words; its verdict


class RankGroups:
    def __init__(self) -> None:
        self._stories: defaultdict[int, dict[int, Story]] = defaultdict(dict)  # by step and rank

    def add(self, table: Table) -> None:
        """A rank may have several tables in a step, such as one for `debug.json`."""
        if (rank := table.place.rank) is not None:  # a step that one side lacks belongs to no rank
            by_rank, story = self._stories[table.place.step or 0], _story(table)
            by_rank[rank] = min(story, by_rank.get(rank, story))

    def groups(self) -> list[RankGroup]:
        """Steps with the same ranks in a story share its group. There are none for a run of one rank."""
        steps: defaultdict[tuple[Story, tuple[int, ...], bool], list[int]] = defaultdict(list)
        for step, by_rank in sorted(self._stories.items()):
            sizes = Counter(by_rank.values())
            ranks = defaultdict(list)
            for rank, story in sorted(by_rank.items()):
                ranks[story].append(rank)
            most = max(sizes.values())
            for story in sorted(ranks, key=lambda story: (story[0], sizes[story])):
                is_odd = sizes[story] < most or (sizes[story] == 1 < len(sizes) and story[0] == 0)
                steps[story, tuple(ranks[story]), is_odd].append(step)
        if all(len(by_rank) == 1 for by_rank in self._stories.values()):
            return []
        return [
            RankGroup(tuple(own), ranks, story[2], story[1], is_odd) for (story, ranks, is_odd), own in steps.items()
        ]


def as_ranges(noun: str, numbers: Iterable[int], most: int = 8) -> str:
    """`ranks 0-16, 18-63`, from numbers in order."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    words = [f"{first}-{last}" if last > first else str(first) for first, last in spans[:most]]
    words += [f"and {sum(last - first + 1 for first, last in spans[most:]):,} more"] * (len(spans) > most)
    return f"{plural(spans[-1][1] - spans[0][0] + 1, noun)} {', '.join(words)}"


def describe_places(places: Iterable[tuple[int, int]]) -> str:
    """`steps 0-1, ranks 0-7; step 2, rank 3`, from pairs of a step and a rank. None is left out."""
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


def _story(table: Table) -> Story:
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

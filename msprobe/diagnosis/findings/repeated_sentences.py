"""The sentences of many tables as one list, in which each sentence stands once with all its steps and ranks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.core.text import as_ranges
from msprobe.diagnosis.findings.rank_groups import describe_places


class RepeatedSentences:
    """Collects sentences with their places. A copy for each rank would grow the summary with the number of ranks."""

    def __init__(self) -> None:
        self._places: list[Place] = []
        self._tables: defaultdict[str, int] = defaultdict(int)  # for each sentence, one bit for each place that has it

    def add(self, place: Place, texts: Iterable[str]) -> None:
        bit = 1 << len(self._places)
        self._places.append(place)
        for text in texts:
            self._tables[text] |= bit

    def sentences(self) -> list[str]:
        @cache
        def prefix(bits: int) -> str:
            return _prefix([place for index, place in enumerate(self._places) if bits >> index & 1])

        return [prefix(bits) + text for text, bits in self._tables.items()]


def _prefix(places: Sequence[Place]) -> str:
    numbers = {(place.step or 0, place.rank or 0) for place in places}
    if len(numbers) > 1 and all(place.rank is None and len(place.label) == 1 for place in places):  # of whole steps
        return f"{as_ranges('step', sorted(step for step, _ in numbers), len(numbers))}: "
    if len(numbers) > 1:
        return f"{describe_places(numbers)}: "
    labels = ", ".join(dict.fromkeys("/".join(place.label) for place in places))
    return f"{labels}: " if labels else ""

"""A policy's ruling on each row.

Waiving a cause does not clear the rows that inherited from it. Their error may hold a second fault, which the first
one hid: so they become warnings while their error is in proportion, and stay errors when it is not.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msprobe.comparison.results import Verdict
from msprobe.config.policy import Defect, Policy, PolicyRule
from msprobe.core.text import counted

INHERITED_GAIN = 32.0  # how far a waived error may grow on its way through a model, unless its entry says otherwise
NOTHING_CHECKED = "nothing was checked: no tensor was compared, or the policy accepts any difference in all that were"
_DEFECTS = {Defect.NONFINITE: "NaN or infinities disagree", Defect.SHAPE: "the shapes differ"}


class ErrorSizes(NamedTuple):
    """How far two floating-point tensors lie apart, under the names that a policy's limits have."""

    relative_l2: float | None = None
    max_abs: float | None = None
    cosine: float | None = None


IDENTICAL = ErrorSizes(0.0, 0.0, 1.0)


class RowFacts(NamedTuple):
    """What a policy knows of a row. A running comparison and a saved table give the same, and so the same ruling."""

    name: str
    verdict: Verdict
    reason: str = ""
    is_compared: bool = False  # a tensor whose values were compared with its partner's
    sizes: ErrorSizes | None = None  # None for indices, masks and arguments, where any difference is a fault
    defect: Defect | None = None
    is_incomplete: bool = False  # it should have been compared and could not be


class Ruling(NamedTuple):
    verdict: Verdict
    reason: str
    entry: PolicyRule | None = None  # the one that decided
    excess: str = ""  # for a row that the policy fails: which limit it exceeds


@dataclass(slots=True)
class PolicyCounts:
    """What a policy has done to some rows. Its entries are known by their numbers, the tolerances first."""

    used: set[int] = field(default_factory=set)
    waived: Counter[int] = field(default_factory=Counter)
    unchecked: int = 0
    failed: int = 0
    first_failure: str = ""
    first_inherited: dict[str, RowFacts] = field(default_factory=dict)  # by the name of the row that it came from

    def add(self, later: "PolicyCounts") -> None:
        self.used |= later.used
        self.waived += later.waived
        self.unchecked += later.unchecked
        self.failed += later.failed
        self.first_failure = self.first_failure or later.first_failure
        self.first_inherited = later.first_inherited | self.first_inherited


class PolicyChecker:
    """Rules on the rows of one run, and keeps count of what the policy changed."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._accepts_anything = [entry for entry in policy.accept if not entry.limits]
        self._entries = *policy.tolerances, *policy.accept
        self._unused = dict(enumerate(self._entries))
        self.counts = PolicyCounts()

    def could_fail(self, row: RowFacts) -> bool:
        """Say whether the row counts as checked: it was compared, and no entry accepts any difference in it."""
        return row.is_compared and not any(entry.pattern.match(row.name) for entry in self._accepts_anything)

    def waives(self, row: RowFacts) -> bool:
        return self._rule_alone(row).verdict is Verdict.PASS

    def rule(self, row: RowFacts) -> Ruling:
        """Apply the policy to a row that did not inherit an error."""
        return self._record(row, self._rule_alone(row))

    def rule_on_inherited(self, row: RowFacts, source: RowFacts | None) -> Ruling:
        """Apply the policy to a row that inherited its error. `source` is the row it came from, before the policy."""
        waiver = self._rule_alone(source) if source else None
        own = self._rule_alone(row)
        if source is None or waiver is None or waiver.verdict is not Verdict.PASS or row.is_incomplete:
            return Ruling(row.verdict, row.reason)
        if own.entry:
            return self._record(row, own)
        # A difference without a size, such as another argument, has that of the first tensor that it changed.
        measure = source if source.sizes or source.defect else self.counts.first_inherited.setdefault(source.name, row)
        if excess := _describe_excess_over_source(row, measure if not row.defect else source, waiver.entry):
            excess = f"{excess}, which the waived difference in {source.name} does not account for"
            return self._record(row, _failure(excess, waiver.entry))
        self.counts.unchecked += 1
        return Ruling(Verdict.WARNING, f"not checked: the waived difference in {source.name} would hide a fault here")

    def notes(self) -> Iterator[str]:
        """Yield what the policy did. Call it after all rows have been ruled on."""
        if self.counts.failed:
            yield f"the policy fails {counted(self.counts.failed, 'row')}, first {self.counts.first_failure}"
        if self.counts.unchecked:
            rows = counted(self.counts.unchecked, "row")
            yield f"the policy leaves {rows} unchecked, where a waived difference would hide a fault"
        for number, count in self.counts.waived.items():
            entry = self._entries[number]
            reason = entry.reason or "within tolerance"
            yield f'the policy waives {counted(count, "row")} under "{entry.match}": {reason}'
        if unused := [entry for number, entry in enumerate(self._entries) if number not in self.counts.used]:
            yield "no row fits the policy's " + ", ".join(f'"{entry.match}"' for entry in unused)

    def _rule_alone(self, row: RowFacts) -> Ruling:
        for number in [number for number, entry in self._unused.items() if entry.pattern.match(row.name)]:
            del self._unused[number]
            self.counts.used.add(number)
        ruling = Ruling(row.verdict, row.reason)
        if row.is_incomplete:
            return ruling
        if row.sizes and not row.defect:
            tolerance = next((entry for entry in self._policy.tolerances if entry.pattern.match(row.name)), None)
            ruling = (_apply_tolerance(row, row.sizes, tolerance) if tolerance else None) or ruling
        if ruling.verdict is Verdict.PASS:
            return ruling
        fitting = [entry for entry in self._policy.accept if entry.pattern.match(row.name)]
        for entry in fitting:
            if _accepts(entry, row):
                return Ruling(Verdict.PASS, f"accepted: {entry.reason} ({ruling.reason})", entry)
        for entry in fitting:
            if ruling.verdict is Verdict.ERROR and row.sizes and (excess := _describe_excess(row.sizes, entry)):
                return _failure(excess, entry)
        return ruling

    def _record(self, row: RowFacts, ruling: Ruling) -> Ruling:
        if ruling.entry and ruling.verdict is Verdict.PASS:
            self.counts.waived[self._entries.index(ruling.entry)] += 1
        elif ruling.entry and ruling.verdict is Verdict.ERROR:
            self.counts.failed += 1
            self.counts.first_failure = self.counts.first_failure or f"{row.name}: {ruling.excess}"
        return ruling


def _failure(excess: str, entry: PolicyRule | None) -> Ruling:
    return Ruling(Verdict.ERROR, f"policy: {excess}", entry, excess)


def _apply_tolerance(row: RowFacts, sizes: ErrorSizes, entry: PolicyRule) -> Ruling | None:
    """Judge a row by the policy's tolerance, or return None where the row keeps its verdict."""
    if excess := _describe_excess(sizes, entry):
        return _failure(excess, entry)
    unknown = _unknown_limits(sizes, entry)
    if row.verdict is Verdict.ERROR and not unknown:
        return Ruling(Verdict.PASS, f'within the tolerance of "{entry.match}" ({row.reason})', entry)
    if row.verdict is Verdict.PASS and len(unknown) == len(entry.limits) and sizes.max_abs != 0:
        return Ruling(Verdict.WARNING, f'not checked: "{entry.match}" limits {unknown[0]}, which this row lacks', entry)
    return None


def _accepts(entry: PolicyRule, row: RowFacts) -> bool:
    if row.defect:
        return row.defect in entry.also
    sizes = row.sizes or ErrorSizes()
    return not _unknown_limits(sizes, entry) and not _describe_excess(sizes, entry)


def _unknown_limits(sizes: ErrorSizes, entry: PolicyRule) -> list[str]:
    return [name for name in entry.limits if getattr(sizes, name) is None]


def _describe_excess(sizes: ErrorSizes, entry: PolicyRule) -> str | None:
    for name, limit in entry.limits.items():
        size = getattr(sizes, name)
        if size is not None and not (size >= limit if name == "cosine" else size <= limit):
            return f'{name} is {size:.6g}, and "{entry.match}" allows {limit:g}'
    return None


def _describe_excess_over_source(row: RowFacts, source: RowFacts, entry: PolicyRule | None) -> str | None:
    if row.defect:
        return None if row.defect is source.defect else _DEFECTS[row.defect]
    limit = entry.inherited_l2 if entry else None
    if limit is None:  # any error can follow from other indices or another shape
        error = source.sizes.relative_l2 if source.sizes and not source.defect else None
        limit = math.inf if error is None else INHERITED_GAIN * error
    if row.sizes and row.sizes.relative_l2 is not None and not row.sizes.relative_l2 <= limit:
        return f"relative_l2 is {row.sizes.relative_l2:.1e}, above {limit:.1e}"
    return None

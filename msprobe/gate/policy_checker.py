"""A policy's ruling on each row.

Waiving a cause does not clear the rows that inherited from it. Their error may hold a second fault, which the first
one hid: so they become warnings while their error is in proportion, and stay errors when it is not.
"""

import math
from collections import Counter
from collections.abc import Iterator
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


class PolicyChecker:
    """Rules on the rows of one run, and keeps count of what the policy changed."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._accepts_anything = [entry for entry in policy.accept if not entry.limits]
        self._unused = dict.fromkeys((*policy.tolerances, *policy.accept))
        self._waived: Counter[PolicyRule | None] = Counter()
        self._first_inherited: dict[str, RowFacts] = {}
        self._unchecked = 0
        self._failed = 0
        self._first_failure = ""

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
        measure = source if source.sizes or source.defect else self._first_inherited.setdefault(source.name, row)
        if excess := _describe_excess_over_source(row, measure if not row.defect else source, waiver.entry):
            excess = f"{excess}, which the waived difference in {source.name} does not account for"
            return self._record(row, _failure(excess, waiver.entry))
        self._unchecked += 1
        return Ruling(Verdict.WARNING, f"not checked: the waived difference in {source.name} would hide a fault here")

    def notes(self) -> Iterator[str]:
        """Yield what the policy did. Call it after all rows have been ruled on."""
        if self._failed:
            yield f"the policy fails {counted(self._failed, 'row')}, first {self._first_failure}"
        if self._unchecked:
            rows = counted(self._unchecked, "row")
            yield f"the policy leaves {rows} unchecked, where a waived difference would hide a fault"
        for entry, count in self._waived.items():
            if entry:
                reason = entry.reason or "within tolerance"
                yield f'the policy waives {counted(count, "row")} under "{entry.match}": {reason}'
        if self._unused:
            yield "no row fits the policy's " + ", ".join(f'"{entry.match}"' for entry in self._unused)

    def _rule_alone(self, row: RowFacts) -> Ruling:
        for entry in [entry for entry in self._unused if entry.pattern.match(row.name)]:
            del self._unused[entry]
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
            self._waived[ruling.entry] += 1
        elif ruling.entry and ruling.verdict is Verdict.ERROR:
            self._failed += 1
            self._first_failure = self._first_failure or f"{row.name}: {ruling.excess}"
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

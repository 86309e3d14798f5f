"""A policy's ruling on each row.

Waiving a cause does not clear the rows that inherited from it. Their error may hold a second fault, which the first
one covered: so they become warnings while their error is in proportion, and stay errors when it is not.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msprobe.comparison.results import Verdict
from msprobe.config.policy import Defect, Policy, PolicyRule
from msprobe.core.text import counted
from msprobe.gate.evidence import Evidence, Sizes

INHERITED_GAIN = 32.0  # how far a waived error may grow on its way through a model, unless its entry says otherwise
NOTHING_CHECKED = "nothing was checked: no tensor was compared, or the policy accepts any difference in all that were"
_DEFECTS = {Defect.NONFINITE: "NaN or infinities disagree", Defect.SHAPE: "the shapes differ"}


class Ruling(NamedTuple):
    verdict: Verdict
    reason: str
    entry: PolicyRule | None = None  # the one that decided


class PolicyChecker:
    """Rules on the rows of one run, and keeps count of what the policy changed."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._blanket = [entry for entry in policy.accept if not entry.limits]
        self._unused = dict.fromkeys((*policy.tolerances, *policy.accept))
        self._waived: Counter[PolicyRule | None] = Counter()
        self._first_heirs: dict[str, Evidence] = {}
        self._covered = 0
        self._broken = 0
        self._first_broken = ""

    def could_fail(self, row: Evidence) -> bool:
        """Whether the row counts as checked."""
        return row.is_compared and not any(entry.pattern.match(row.name) for entry in self._blanket)

    def waives(self, row: Evidence) -> bool:
        return self._on_its_own(row).verdict is Verdict.PASS

    def rule(self, row: Evidence) -> Ruling:
        """For a row that did not inherit an error."""
        return self._counted(row, self._on_its_own(row))

    def rule_on_heir(self, row: Evidence, source: Evidence | None) -> Ruling:
        """`source` is the row where its error entered, as it was before any ruling; None if that is not at hand."""
        waiver = self._on_its_own(source) if source else None
        own = self._on_its_own(row)
        if source is None or waiver is None or waiver.verdict is not Verdict.PASS or row.is_incomplete:
            return Ruling(row.verdict, row.reason)
        if own.entry:
            return self._counted(row, own)
        # A difference without a size, such as another argument, has that of the first tensor that it changed.
        measure = source if source.sizes or source.defect else self._first_heirs.setdefault(source.name, row)
        if excess := _beyond_inheritance(row, measure if not row.defect else source, waiver.entry):
            reason = f"policy: {excess}, which the waived difference in {source.name} does not account for"
            return self._counted(row, Ruling(Verdict.ERROR, reason, waiver.entry))
        self._covered += 1
        return Ruling(Verdict.WARNING, f"not checked: the waived difference in {source.name} would hide a fault here")

    def notes(self) -> Iterator[str]:
        """What the policy did, once all rows have been ruled on."""
        if self._broken:
            yield f"the policy fails {counted(self._broken, 'row')}, first {self._first_broken}"
        if self._covered:
            rows = counted(self._covered, "row")
            yield f"the policy leaves {rows} unchecked, where a waived difference would hide a fault"
        for entry, count in self._waived.items():
            if entry:
                reason = entry.reason or "within tolerance"
                yield f'the policy waives {counted(count, "row")} under "{entry.match}": {reason}'
        if self._unused:
            yield "no row fits the policy's " + ", ".join(f'"{entry.match}"' for entry in self._unused)

    def _on_its_own(self, row: Evidence) -> Ruling:
        for entry in [entry for entry in self._unused if entry.pattern.match(row.name)]:
            del self._unused[entry]
        ruling = Ruling(row.verdict, row.reason)
        if row.is_incomplete:
            return ruling
        if row.sizes and not row.defect:
            tolerance = next((entry for entry in self._policy.tolerances if entry.pattern.match(row.name)), None)
            ruling = (_by_tolerance(row, row.sizes, tolerance) if tolerance else None) or ruling
        if ruling.verdict is Verdict.PASS:
            return ruling
        fitting = [entry for entry in self._policy.accept if entry.pattern.match(row.name)]
        for entry in fitting:
            if _accepts(entry, row):
                return Ruling(Verdict.PASS, f"accepted: {entry.reason} ({ruling.reason})", entry)
        for entry in fitting:
            if ruling.verdict is Verdict.ERROR and row.sizes and (excess := _excess(row.sizes, entry)):
                return Ruling(Verdict.ERROR, excess, entry)
        return ruling

    def _counted(self, row: Evidence, ruling: Ruling) -> Ruling:
        if ruling.entry and ruling.verdict is Verdict.PASS:
            self._waived[ruling.entry] += 1
        elif ruling.entry and ruling.verdict is Verdict.ERROR:
            self._broken += 1
            self._first_broken = self._first_broken or f"{row.name}: {ruling.reason.removeprefix('policy: ')}"
        return ruling


def _by_tolerance(row: Evidence, sizes: Sizes, entry: PolicyRule) -> Ruling | None:
    """None where the row keeps its verdict."""
    if excess := _excess(sizes, entry):
        return Ruling(Verdict.ERROR, excess, entry)
    unknown = _unknown_limits(sizes, entry)
    if row.verdict is Verdict.ERROR and not unknown:
        return Ruling(Verdict.PASS, f'within the tolerance of "{entry.match}" ({row.reason})', entry)
    if row.verdict is Verdict.PASS and len(unknown) == len(entry.limits) and sizes.max_abs != 0:
        return Ruling(Verdict.WARNING, f'not checked: "{entry.match}" limits {unknown[0]}, which this row lacks', entry)
    return None


def _accepts(entry: PolicyRule, row: Evidence) -> bool:
    if row.defect:
        return row.defect in entry.also
    sizes = row.sizes or Sizes()
    return not _unknown_limits(sizes, entry) and not _excess(sizes, entry)


def _unknown_limits(sizes: Sizes, entry: PolicyRule) -> list[str]:
    return [name for name in entry.limits if getattr(sizes, name) is None]


def _excess(sizes: Sizes, entry: PolicyRule) -> str | None:
    for name, limit in entry.limits.items():
        size = getattr(sizes, name)
        if size is not None and not (size >= limit if name == "cosine" else size <= limit):
            return f'policy: {name} is {size:.6g}, and "{entry.match}" allows {limit:g}'
    return None


def _beyond_inheritance(row: Evidence, source: Evidence, entry: PolicyRule | None) -> str | None:
    if row.defect:
        return None if row.defect is source.defect else _DEFECTS[row.defect]
    limit = entry.inherited_l2 if entry else None
    if limit is None:  # any error can follow from other indices or another shape
        error = source.sizes.relative_l2 if source.sizes and not source.defect else None
        limit = math.inf if error is None else INHERITED_GAIN * error
    if row.sizes and row.sizes.relative_l2 is not None and not row.sizes.relative_l2 <= limit:
        return f"relative_l2 is {row.sizes.relative_l2:.1e}, above {limit:.1e}"
    return None

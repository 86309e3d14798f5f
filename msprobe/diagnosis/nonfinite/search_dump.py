"""Where NaN and infinities begin, over the ranks and steps of one dump."""

from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.measure.rows import source_of
from msprobe.core.errors import UserError
from msprobe.diagnosis.nonfinite.kinds import MINUS_INF
from msprobe.diagnosis.nonfinite.search_rank import CollectiveId, NonFiniteOrigin, search_rank
from msprobe.dump.model import Dump, Format, Malformed, Tensor, Value, enclosing_modules
from msprobe.dump.read.dump_json import attach_parents, attach_stacks, is_idle, read_dump
from msprobe.dump.read.find_dumps import DumpFile, find_dumps


class Anomaly(NamedTuple):
    """An origin, with its place in the dump."""

    file: DumpFile
    origin: NonFiniteOrigin
    modules: list[str]  # outermost first

    @property
    def is_minus_inf(self) -> bool:
        """Say whether it is only -inf, which is often meant: the logarithm of zero, in a mask or a bucket's number."""
        return self.origin.kinds is MINUS_INF


@dataclass(slots=True)
class OverflowReport:
    anomalies: list[Anomaly] = field(default_factory=list)  # of the first step with any, earliest first; -inf last
    checked: int = 0  # tensors
    unchecked: int = 0
    incomplete: list[str] = field(default_factory=list)
    has_masks: bool = False
    uncounted: int = 0  # as in `RankSearch`


def find_anomalies(path: Path) -> OverflowReport:
    report = OverflowReport()
    layout = find_dumps(path)
    files = layout.files
    report.incomplete += filter(None, [layout.describe_staleness()])
    if any(file.format is not Format.RECORDS for file in files):
        raise UserError(f"{path} has no dump.json", remedy="overflow_check reads neither graph dumps nor loose tensors")
    idle = {file for file in files if is_idle(file.path)}
    busy_ranks = {file.rank for file in files if file not in idle}
    files = [file for file in files if file not in idle or file.rank not in busy_ranks]
    unusable: list[UserError] = []
    for _, step in groupby(files, lambda file: (file.section, file.step)):
        found: list[Anomaly] = []
        sent: set[CollectiveId] = set()
        for file in step:
            try:
                dump = read_dump(file.path)
            except UserError as error:  # a rank that died must not cost the others their search
                unusable.append(error)
                report.incomplete.append(error.cause)
                continue
            _count_tensors(dump, report)
            search = search_rank(dump.calls, partial(_count_infinities, dump))
            report.uncounted += search.uncounted
            sent |= search.sent
            report.has_masks |= search.has_masks
            if search.origins:
                attach_stacks(dump)
                attach_parents(dump)
                calls = {call.name: call for call in dump.calls}
                found += [Anomaly(file, origin, [*enclosing_modules(origin.call, calls)]) for origin in search.origins]
        # A collective that passes on another rank's NaN is not where it began.
        own = [anomaly for anomaly in found if anomaly.origin.collective not in sent] or found
        # Nor is a gradient that was summed over the ranks.
        own = [anomaly for anomaly in own if not anomaly.origin.call.is_for_optimizer] or own
        report.anomalies += sorted(own, key=lambda anomaly: anomaly.origin.collectives_before)
        if not all(anomaly.is_minus_inf for anomaly in own):
            break
    doubtful = [anomaly for anomaly in report.anomalies if anomaly.is_minus_inf]
    report.anomalies = [anomaly for anomaly in report.anomalies if not anomaly.is_minus_inf] + doubtful[:1]
    if len(unusable) == len(files):
        raise unusable[0]
    return report


def _count_tensors(dump: Dump, report: OverflowReport) -> None:
    before = report.checked
    for call in dump.calls:
        for value in call.values:
            content = value.content
            if type(content) is Tensor and content.max is not None and content.min is not None:
                report.checked += 1
            elif type(content) is Malformed or (type(content) is Tensor and 0 not in content.shape):
                report.unchecked += 1
    if dump.damage:
        report.incomplete.append(dump.damage)
    elif report.checked == before:
        report.incomplete.append(f"nothing was checked in {dump.path}: it has no tensor with a max and a min")


def _count_infinities(dump: Dump, value: Value) -> int | None:
    """Take the count from msprobe's own record of a tensor, or else from its file."""
    assert type(value.content) is Tensor
    if sketch := value.content.sketch:
        return sketch.positive_inf + sketch.negative_inf
    if (source := source_of(dump, value)) is None:
        return None
    from msprobe.comparison.measure.tensor_pairs import measure_pair

    try:
        return measure_pair(source, source).deviation.bench_nonfinite
    except UserError:
        return None

"""A comparison's outcome in words, for the terminal, the advisor file and the workbook's summary sheet."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msprobe.comparison.results import Evidence, Finding, Kind, RankGroup, Summary, Table, Verdict
from msprobe.core.text import as_ranges, counted, plural, printable

ADVICE = {
    Kind.WEIGHTS: "load the same checkpoint on both sides, and check any code that converts it",
    Kind.MISSING: "check the code that saves or converts the checkpoint; for a renamed weight, give --module_names",
    Kind.DATA: "feed both sides the same data; if they get it, look at the unrecorded code just before this call",
    Kind.ARGUMENT: "pass the same argument on both sides, and compare the two models' settings",
    Kind.CALLS: "compare the two models' code at this line: the bench computes something else here",
    Kind.RANDOM_STATE: "devices draw different numbers from one seed: turn dropout off, or draw on the CPU",
    Kind.NONFINITE: "run this call in a wider dtype, or scale its inputs down",
    Kind.SHAPE: "compare the two models' sizes; if the runs batch their data differently, record both at level mix",
    Kind.DTYPE: "look for a cast that only one side makes",
    Kind.PRECISION: "turn off TF32, HF32 or a fused low-precision kernel for this call, or accept the loss",
    Kind.SCALE: "look for a factor that only one side applies: a mean against a sum, a loss scale, an epsilon",
    Kind.OFFSET: "look for a term that only one side adds, such as a bias",
    Kind.PERMUTED: "look for another memory layout, or a transpose that only one side makes",
    Kind.REGION: "suspect the kernel's tiling or padding: run the call alone on its recorded inputs",
    Kind.GRADIENT: "run this call's backward alone on its recorded inputs, and check it against the CPU",
    Kind.UPDATE: "compare the two optimizers' settings, schedules and clipping, and see that each update arrives",
    Kind.REDUCTION: "see that this tensor is reduced once, over the right group, and check accumulation and clipping",
    Kind.SHARD: "check the code that cuts the checkpoint into shards, and the order of the ranks in their group",
    Kind.REPLICA: "see that these ranks start from the same tensor, and that each gets every reduction and update",
    Kind.NONDETERMINISM: "set that switch, and record both runs again; until then, expect this noise between any two",
    Kind.SPIKE: "look at this step's batch and learning rate; if a rerun does not show it, suspect the device",
    Kind.COLLAPSE: "look for dead or saturated units, an underflow, or code that begins to zero this tensor",
    Kind.UNEXPLAINED: "run this call alone on its recorded inputs, on both devices",
}
_STORED_WEIGHT = "stored_weight"  # the rule for the weights of two checkpoints, where there is no call to look at
_STORED_WEIGHT_ADVICE = (
    "see that both checkpoints are of the same run and step, and check the code that converts this weight"
)
_STORED_WEIGHT_EVIDENCE = "the names, shapes and values in the two checkpoints"
EVIDENCE = {
    Evidence.REPLAY: "PyTorch computed the call again in float64",
    Evidence.REFERENCE: "the call was computed again in float64, from each side's own inputs",
    Evidence.SAMPLES: "64 sampled elements of each tensor",
    Evidence.CONTROL: "the measured error, against that of the control in the same tensor",
    Evidence.TENSORS: "the measured error, against what the call's inputs explain",
    Evidence.SKETCHES: "the error that sketches show, against what the call's inputs explain",
    Evidence.STATISTICS: "max, min, mean and norm, which show only a part of an error",
    Evidence.CHECKSUMS: "checksums, which cannot tell rounding from a fault",
    Evidence.CURVES: "the monitored values, against those of other steps and other ranks",
    Evidence.RECORDS: "the recorded arguments, shapes and calls",
}
LABEL_WIDTH = 11
_LISTED = 3


class Line(NamedTuple):
    """A line for the terminal. `tone` gives its colour."""

    label: str
    text: str
    tone: Verdict | None = None
    is_path: bool = False


def headline(summary: Summary) -> str:
    """Return the sentence that follows a run's verdict."""
    if not summary.has_bench:
        return _single_run_headline(summary)
    incomplete = ", and the comparison is incomplete" if summary.incomplete else ""
    if summary.findings and all(finding.rule in ("judge_shared_nan", "shared_nan") for finding in summary.findings):
        return "both runs end in NaN or infinities, which cannot be compared"
    if summary.findings and summary.course and summary.course.measure == "distance":
        first = summary.findings[0]
        what = "the copies of a parameter" if first.kind is Kind.REPLICA else "the runs"
        return f"{what} part at step {first.step}, in the {first.stage} stage" + incomplete
    if summary.findings:
        are_weights = [finding.rule == _STORED_WEIGHT for finding in summary.findings]
        noun = "weight" if all(are_weights) else "tensor" if any(are_weights) else "call"
        calls = counted(len(_distinct_findings(summary.findings)), f"{noun} differs", f"{noun}s differ")
        return f"{calls} by more than rounding explains{incomplete}"
    if summary.incomplete:
        return "the comparison is incomplete"
    if summary.verdict is Verdict.ERROR:
        return "some rows differ by more than is allowed"
    if summary.verdict is Verdict.WARNING:
        return "no fault found, but not everything could be checked"
    return "the runs agree, up to rounding"


def _single_run_headline(summary: Summary) -> str:
    if summary.findings:
        first = summary.findings[0]
        return f"{first.kind} at step {first.step}, in the {first.stage} stage"
    if summary.incomplete:
        return "the run is incomplete"
    if summary.verdict is Verdict.WARNING:
        return "no fault found, but not everything could be checked"
    return "no NaN, spike, collapse or drifted replica found"


def verdict_counts_text(rows: Counter[Verdict]) -> str:
    return ", ".join(f"{rows[verdict]:,} {verdict}" for verdict in Verdict if rows[verdict])


def coverage_text(summary: Summary) -> str:
    coverage, verdicts = summary.coverage, verdict_counts_text(summary.rows)
    if not summary.has_bench:
        return f"{summary.rows.total():,} checked ({verdicts})"
    gaps = {
        "only in the target": coverage.target_only,
        "only in the bench": coverage.bench_only,
        "unreadable": coverage.unreadable,
    }
    text = ", ".join(
        [f"{coverage.compared:,} compared", *(f"{count:,} {what}" for what, count in gaps.items() if count)]
    )
    return f"{text} ({verdicts})" if verdicts else text


def advice_for(finding: Finding) -> str:
    is_about_a_call = finding.kind not in (Kind.MISSING, Kind.REPLICA)
    return _STORED_WEIGHT_ADVICE if finding.rule == _STORED_WEIGHT and is_about_a_call else ADVICE[finding.kind]


def evidence_text(finding: Finding) -> str:
    """Say what a finding rests on, and which rule of the diagnosis found it."""
    basis = _STORED_WEIGHT_EVIDENCE if finding.rule == _STORED_WEIGHT else EVIDENCE[finding.evidence]
    return basis + (f" (rule {finding.rule})" if finding.rule else "")


def rank_group_text(group: RankGroup) -> str:
    odd = f" {plural(len(group.ranks), 'stands', 'stand')} out" if group.is_odd else ""
    return f"{as_ranges('step', group.steps)}, {as_ranges('rank', group.ranks)}{odd}: {group.story}"


def finding_lines(finding: Finding, with_place: bool, rows_of: str = "") -> Iterator[Line]:
    """Describe one finding. `rows_of` says which rows were counted as inherited, if not those of the whole run."""
    place = f"  (step {finding.step}, {as_ranges('rank', finding.ranks or [finding.rank or 0])})" if with_place else ""
    yield Line("Suspect", f"{finding.call}{place}", Verdict.ERROR)
    yield Line("", f"{finding.kind}: {finding.message}")
    if finding.source:
        yield Line("", f"at {finding.source}")
    if finding.modules:
        yield Line("", f"in {finding.modules[-1]}")
    if finding.inherited_rows:
        yield Line("", f"{counted(finding.inherited_rows, 'later row')}{rows_of} inherited it")
    if finding.repeats:
        calls = f"{len(finding.repeats):,} later calls from this line" if finding.repeats[1:] else finding.repeats[0]
        yield Line("", f"and {calls}, in the same way")
    yield Line("", f"evidence: {evidence_text(finding)}")
    if finding.replay:
        yield Line("", f"replay: {finding.replay}")
    yield Line("", f"try: {advice_for(finding)}")
    if finding.repro:
        yield Line("", f"repro: {finding.repro}", is_path=True)


def screen(summary: Summary, files: Sequence[Path], several_tables: bool, described: int = 1) -> Iterator[Line]:
    """Yield the summary of a run, with `described` findings in full. With one, it fits a terminal's screen."""
    yield Line("Verdict", f"{summary.verdict}: {headline(summary)}", summary.verdict)
    yield from first_lines("Effect", summary.effects, 2)
    yield from first_lines("Settings", summary.settings, _LISTED, Verdict.WARNING)
    yield from first_lines("Layout", summary.layouts, 2)
    yield from first_lines("Control", summary.controls, _LISTED)
    yield Line("Rows", coverage_text(summary))
    if summary.findings:
        distinct = _distinct_findings(summary.findings)
        for finding in distinct[:described]:
            yield from finding_lines(finding, several_tables)
        yield from first_lines("Also", list(map(_short_text, distinct[described:])), 2)
    if len(summary.rank_groups) > 1:
        first = summary.findings[0].step if summary.findings else None
        groups = sorted(
            summary.rank_groups, key=lambda g: (first not in g.steps, g.verdict is Verdict.PASS, not g.is_odd)
        )
        yield from first_lines("Ranks", list(map(rank_group_text, groups)), _LISTED)
    yield from first_lines("Incomplete", summary.incomplete, _LISTED, Verdict.ERROR)
    yield from first_lines("Unchecked", [*summary.unmatched, *summary.warnings], _LISTED - 1, Verdict.WARNING)
    yield from first_lines("Repeat", summary.repeatability, 1)
    yield from (Line("" if index else "Next", text, is_path=True) for index, text in enumerate(summary.next_steps))
    yield from first_lines("Note", summary.notes, _LISTED)
    if len(files) > 4:
        named = [file for file in files[:-1] if file.suffix == ".html"] + [files[-1]]
        yield Line("Files", f"{len(files) - len(named)} files in {files[-1].parent}, and")
        yield from (Line("", str(file), is_path=True) for file in named)
    else:
        yield from (Line("" if index else "Files", str(file), is_path=True) for index, file in enumerate(files))


def _short_text(finding: Finding) -> str:
    return f"{finding.call} ({finding.kind}{f' at step {finding.step}' if finding.stage else ''})"


def as_text(lines: Iterable[Line]) -> str:
    return "\n".join(f"{line.label:<{LABEL_WIDTH}}{printable(line.text)}" for line in lines)


def row_lines(table: Table) -> Iterator[str]:
    """Yield one line for each row, for a log."""
    where = "".join(f"{part} " for part in table.place.label)
    for row in table.rows():
        error = f" {row.deviation.relative_l2:.1e}" if row.deviation else ""
        yield printable(f"{where}{row.verdict:<8}{row.target.name}{error} {row.reason}".rstrip())


def summary_fields(table: Table, most: int) -> list[tuple[str, str]]:
    """Return the lines of a Summary sheet, at most `most`. If any were left out, the last one says so."""
    fields = list(_all_fields(table))
    if len(fields) > most:
        left_out = len(fields) - most + 1
        fields[most - 1 :] = [("Left out", f"{left_out:,} more lines do not fit a sheet; the summary file has them")]
    return fields


def _all_fields(table: Table) -> Iterator[tuple[str, str]]:
    summary = table.summary
    yield "Verdict", f"{summary.verdict}: {headline(summary)}"
    yield from (("Effect", text) for text in summary.effects)
    yield from (("Setting", text) for text in summary.settings)
    yield from (("Layout", text) for text in summary.layouts)
    yield "Target", str(table.target or "")
    yield "Bench", str(table.bench or "")
    yield "Rows", coverage_text(summary)
    for finding in summary.findings:  # without numbers: a table is written before the run's order is known
        yield from (line[:2] for line in finding_lines(finding, bool(table.place.label), " of this table"))
    yield from (("Incomplete", text) for text in summary.incomplete)
    yield from (("Unchecked", text) for text in (*summary.unmatched, *summary.warnings))
    yield from (("Next", text) for text in summary.next_steps)
    yield from (("Note", text) for text in summary.notes)


def _distinct_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Keep one finding of those that are the same fault on several ranks or steps."""
    firsts: dict[tuple[object, ...], Finding] = {}
    for finding in findings:
        firsts.setdefault((finding.call, finding.kind), finding)
    return list(firsts.values())


def first_lines(label: str, texts: Sequence[str], limit: int, tone: Verdict | None = None) -> Iterator[Line]:
    for index, text in enumerate(texts[:limit]):
        more = f" (and {len(texts) - limit:,} more)" if index == limit - 1 and len(texts) > limit else ""
        yield Line("" if index else label, text + more, tone)

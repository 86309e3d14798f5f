"""The first call that gives different results for identical inputs, in two recordings of one side."""

from collections.abc import Iterator, Mapping
from typing import Any

from msprobe.comparison.results import CallPair, Cause, Kind, Row, Unrepeated, Verdict
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.noise.operands import evidence_of
from msprobe.dump.model import Call, Dump, Mode, Phase, Role, Tensor, checksums_compare
from msprobe.operators.arguments import draws_random_numbers, is_ignored
from msprobe.operators.entry import Family
from msprobe.operators.table import common_name, family_of

_SEEDING = "msprobe.pytorch.seed_all() before the model and the data loader are made"
_MORE_CALLS = 'level "mix", which shows the calls between modules'
_UNSURE = 'inputs whose statistics are identical (the task "tensor" shows whether the inputs are)'
_DETERMINISTIC = "torch.use_deterministic_algorithms(True)"
_LAST_RESORT = {
    "npu": "torch.npu.set_deterministic_level(2)",
    "cpu": "torch.set_num_threads(1)",
}


def find_unrepeated(sides: Sides, is_repetition: bool) -> None:
    """Set the table's `unrepeated`, if the user says that one side was recorded twice, or no setting differs."""
    target, bench = sides.dumps or (None, None)
    if target is None or bench is None or sides.table.summary.layouts:
        return
    if not (is_repetition or (target.environment and not sides.table.summary.settings)):
        return
    if is_repetition and (mistake := _describe_mistake(sides, target, bench)):
        sides.table.absent.append(f"{mistake}, so these are not two recordings of one side")
        return
    found = next(_differing_rows(sides), None)
    if found is None:
        return
    if not is_repetition and (found[2].target.role is not Role.OUTPUT or _describe_mistake(sides, target, bench)):
        return
    position, pair, row = found
    asks_otherwise = pair.target.may_depend_on_scale or (row.cause and row.cause.kind in (Kind.ARGUMENT, Kind.CALLS))
    if asks_otherwise and not is_repetition:
        return
    call, is_result = pair.target, row.target.role is Role.OUTPUT
    # A sum over ranks differs if any rank's share does, and that rank's own table names the call.
    is_shared = family_of(call.operator) is Family.COLLECTIVE or call.is_for_optimizer
    what = "is given other values, which no recorded call made"
    if is_result:
        what = f"gives different results for {_UNSURE if sides.table.mode is Mode.STATISTICS else 'identical inputs'}"
    switches = (
        list(_switches(call, is_shared, target.environment or {}))
        if is_result
        else [_SEEDING, *([] if sides.has_api_calls else [_MORE_CALLS])]
    )
    advice = f"try {', and then '.join(switches)}" if switches else "no switch is left, so replace this operator"
    sides.table.unrepeated = Unrepeated(is_shared, position, call.name, f"{what}; {advice}")
    if is_repetition:
        _make_first_cause(sides, position, pair, row, f"it {what}; {advice}")


def _describe_mistake(sides: Sides, target: Dump, bench: Dump) -> str | None:
    if target.path.samefile(bench.path):
        return "the target and the bench are the same dump"
    for row in sides.table.rows():
        own, other = row.target.content, row.bench and row.bench.content
        if type(own) is Tensor and type(other) is Tensor and own.dtype != other.dtype:
            return f"{row.target.name} is {own.dtype} in the target and {other.dtype} in the bench"
    return None


def _differing_rows(sides: Sides) -> Iterator[tuple[int, CallPair, Row]]:
    for position, pair in enumerate(sides.calls):
        call = pair.target
        is_enclosing = call.is_module and sides.has_api_calls and not call.is_for_optimizer
        if family_of(call.operator) is Family.UNINITIALIZED or (is_enclosing and call.phase is not Phase.FORWARD):
            continue
        for row in pair.rows:
            if _differs(row) and not (row.is_left_out or _is_harmless(row) or is_ignored(call, row.target)):
                yield position, pair, row


def _differs(row: Row) -> bool:
    target, bench = row.target.content, row.bench and row.bench.content
    if type(target) is not Tensor or type(bench) is not Tensor:
        return False
    if checksums_compare(target, bench):
        return target.checksum != bench.checksum
    return target.shape != bench.shape or bool(
        row.deviation and (row.deviation.differing or row.deviation.nonfinite_mismatches)
    )


def _is_harmless(row: Row) -> bool:
    return row.cause is not None and row.cause.rule == "uninitialized_memory"


def _switches(call: Call, is_shared: bool, environment: Mapping[str, Any]) -> Iterator[str]:
    """Yield the settings that may make this call repeatable and are not in force yet, the likeliest first."""
    device, family = str(environment.get("device", "")).partition(":")[0], family_of(call.operator)
    if call.phase is Phase.FORWARD and draws_random_numbers(call):
        yield "msprobe.pytorch.seed_all() before the step"
        return
    variables = {
        ("npu", True): "HCCL_DETERMINISTIC=true",
        ("cuda", True): "NCCL_ALGO=Ring",
        ("npu", False): "CLOSE_MATMUL_K_SHIFT=1",
        ("cuda", False): "CUBLAS_WORKSPACE_CONFIG=:4096:8",
    }
    variable = variables.get((device, is_shared), "") if is_shared or family is Family.CONTRACTION else ""
    is_convolution = common_name(call.operator).startswith("conv") and device == "cuda"
    if is_convolution and (environment.get("cudnn.benchmark") or not environment.get("cudnn.deterministic")):
        yield "torch.backends.cudnn.deterministic = True with torch.backends.cudnn.benchmark = False"
    elif variable and not is_convolution and variable.partition("=")[0] not in environment:
        yield f"the environment variable {variable}"
    if not environment.get("deterministic_algorithms"):
        yield _DETERMINISTIC
    elif device in _LAST_RESORT and not (device == "cpu" and environment.get("threads") == 1):
        yield _LAST_RESORT[device]


def _make_first_cause(sides: Sides, position: int, pair: CallPair, row: Row, reason: str) -> None:
    """Fail the row however small its error is. Any other cause of the table may follow from it."""
    table = sides.table
    if row.cause and row.cause.row is not row and row.cause.verdict is Verdict.ERROR:
        return  # it comes from an earlier step or from another rank
    cause = (
        row.cause if row.cause and row.cause.row is row else Cause(table.place, position, pair.target, row, None, "")
    )
    cause.kind, cause.reason, cause.rule, cause.evidence = (
        Kind.NONDETERMINISM,
        reason,
        "find_unrepeated",
        evidence_of(row),
    )
    cause.verdict, cause.reach = Verdict.ERROR, -1
    row.verdict, row.reason, row.cause = Verdict.ERROR, reason, cause
    table.causes = [cause, *(other for other in table.causes if other is not cause)]

"""Checking several calls that have the same weight, and reading it once. This runs in a worker process."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

from msprobe.comparison.measure.equal_files import content_key
from msprobe.comparison.measure.tensor_pairs import open_side
from msprobe.comparison.results import OwnError
from msprobe.core.dtypes import Dtype
from msprobe.core.errors import TensorFileError
from msprobe.core.pools.pool import Failure
from msprobe.core.pools.worker import result_or_failure
from msprobe.diagnosis.own_error.bound_calls import SideCall, largest_stored_argument
from msprobe.diagnosis.own_error.check import check_result
from msprobe.formats.lazy import LazyTensor, from_array


def check_results(*checks: tuple[Sequence[SideCall], Dtype]) -> list[OwnError | Failure | None]:
    """Return what `check_result` gives for each check. Each side's largest argument is the same in all of them."""
    if len(checks) == 1:
        return [result_or_failure(check_result, checks[0])]
    kept: dict[Hashable, LazyTensor] = {}
    return [
        result_or_failure(check_result, ([_with_argument_in_memory(side, kept) for side in sides], dtype))
        for sides, dtype in checks
    ]


def _with_argument_in_memory(side: SideCall, kept: dict[Hashable, LazyTensor]) -> SideCall:
    """Return the call with its largest argument taken from `kept`, where it is put if it is new."""
    largest = largest_stored_argument(side)
    if largest is None:
        return side
    name, source = largest
    with suppress(TensorFileError, OSError, MemoryError):  # the check then reads it itself, and reports the fault
        key = content_key(source)
        if key not in kept:
            stored = open_side("", *source).stored
            kept[key] = from_array(stored.read(), stored.dtype)
        in_memory = side.arguments[name]._replace(file=(*source[:4], lambda: kept[key]))
        return side._replace(arguments=side.arguments | {name: in_memory})
    return side

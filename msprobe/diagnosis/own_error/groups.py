"""Sending checks to the workers in groups, so that a tensor which several of them use is read once."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from msprobe.comparison.measure.equal_files import content_key
from msprobe.comparison.measure.rows import files_of
from msprobe.comparison.results import OwnError, Row
from msprobe.core.pools.pool import BATCH_BYTES, Failure, Pool, Task
from msprobe.core.statistics.difference import Difference
from msprobe.diagnosis.own_error.bound_calls import Recorded, SideCall, tensors_of
from msprobe.dump.model import dtype_of

if TYPE_CHECKING:
    from msprobe.comparison.measure.tensor_pairs import Source

_CHECK_ALONE = "msprobe.diagnosis.own_error.check:check_result"
_CHECK_GROUP = "msprobe.diagnosis.own_error.kept_tensors:check_group"
_CHECKS_PER_GROUP = 32  # so that the calls of a long generation still spread over the workers
_MAX_KEPT_BYTES = 128 << 20  # of a group's tensors, apart from the weight of each side
_WEIGHT_BYTES = 4 << 20  # an argument counts as a weight if its calls would otherwise read this much of it

Check = tuple[Row, Task]  # the task has the arguments of `check_result`


@dataclass
class Answers:
    """What groups of checks have found."""

    own_errors: dict[int, OwnError | None] = field(default_factory=dict)  # by the `id` of the row
    failed: set[int] = field(default_factory=set)  # the `id`s of the rows whose group gave no answer
    differences: dict[Hashable, Difference] = field(default_factory=dict)  # by the `content_key`s of the two files


class _Member(NamedTuple):
    row: Row
    task: Task
    keys: "dict[Source, Hashable]"  # the `content_key` of each file that it reads
    sizes: dict[Hashable, int]  # in bytes, by these keys
    largest: tuple[Hashable, ...]  # the key of each side's largest argument


def run_checks(
    checks: Sequence[Check], pool: Pool, failed: set[int]
) -> Iterator[tuple[Row, OwnError | Failure | None]]:
    """Yield each row with its own error.

    Where a group fails, or has `failed` before, its checks are run alone, so that only the one at fault fails.
    """
    groups = _group([(row, task) for row, task in checks if id(row) not in failed])
    groups = [group for group in groups if len(group) > 1]
    answers = _run_groups(groups, [{} for _ in groups], pool, lambda done, total: None)
    alone: list[Check] = []
    for row, task in checks:
        if id(row) in answers.own_errors:
            yield row, answers.own_errors[id(row)]
        elif id(row) in failed or id(row) in answers.failed:
            alone.append((row, task._replace(size=max(task.size, BATCH_BYTES))))  # a cluster gives up on whole batches
        else:
            alone.append((row, task))
    for index, result in pool.run(_CHECK_ALONE, [task for _, task in alone]):
        yield alone[index][0], result


def measure_and_check(checks: Sequence[Check], pool: Pool, progress: Callable[[int, int], None]) -> Answers:
    """Measure the tensors of paired calls, and compute those calls again whose results differ by more than a rounding.

    Whatever has no answer afterwards is left to be measured and checked in the usual way, which reports any fault.
    """
    groups = _group(checks)
    pairs: list[dict[Hashable, tuple[Source, Source]]] = [{} for _ in groups]
    taken: set[Hashable] = set()
    # A worker needs the results of all its calls, whereas any one group can measure an argument.
    for are_results in (True, False):
        for group, own in zip(groups, pairs, strict=True):
            for member in group:
                sides = ([side.checked] if are_results else _tensors(side) for side in member.task.arguments[0])
                for target, bench in zip(*sides, strict=False):
                    assert target.file and bench.file
                    key = member.keys[target.file], member.keys[bench.file]
                    is_comparable = target.tensor.shape == bench.tensor.shape and 0 not in target.tensor.shape
                    if is_comparable and (are_results or key not in taken):
                        own[key] = target.file, bench.file
                        taken.add(key)
    return _run_groups(groups, pairs, pool, progress)


def _run_groups(
    groups: list[list[_Member]],
    pairs: "list[dict[Hashable, tuple[Source, Source]]]",
    pool: Pool,
    progress: Callable[[int, int], None],
) -> Answers:
    """Run each group as one task, which also measures the group's `pairs`."""
    tasks = [
        Task(
            ([member.task.arguments for member in group], list(own.values())),
            sum(member.task.size for member in group),
            files_of(dict.fromkeys(source for member in group for source in member.keys)),
        )
        for group, own in zip(groups, pairs, strict=True)
    ]
    sizes = [sum({key: size for member in group for key, size in member.sizes.items()}.values()) for group in groups]
    answers, done, total = Answers(), 0, sum(sizes)
    for index, result in pool.run(_CHECK_GROUP, tasks):
        if isinstance(result, Failure):
            answers.failed.update(id(member.row) for member in groups[index])
        else:
            own_errors, differences = result
            answers.own_errors.update((id(groups[index][place].row), own_error) for place, own_error in own_errors)
            answers.differences.update(zip(pairs[index], differences, strict=True))
        done += sizes[index]
        progress(done, total)
    return answers


def _group(checks: Sequence[Check]) -> list[list[_Member]]:
    """Put together the checks that have the same weight. The others stay in order, since each reads the last result."""
    members = [member for check in checks if (member := _as_member(*check))]
    uses = Counter(member.largest for member in members)
    by_weight: dict[tuple[Hashable, ...], list[_Member]] = {}
    for member in members:
        is_weight = uses[member.largest] * sum(member.sizes[key] for key in member.largest) >= _WEIGHT_BYTES
        by_weight.setdefault(member.largest if is_weight else (), []).append(member)
    return [group for weight, alike in by_weight.items() for group in _cut_to_fit(alike, weight)]


def _cut_to_fit(members: list[_Member], weight: tuple[Hashable, ...]) -> Iterator[list[_Member]]:
    """Cut checks into groups whose tensors a worker can keep. A check that is too large for that is left out."""
    group: list[_Member] = []
    kept: dict[Hashable, int] = {}
    for member in members:
        own = {key: size for key, size in member.sizes.items() if key not in weight}
        if sum(own.values()) > _MAX_KEPT_BYTES:
            continue
        if len(group) == _CHECKS_PER_GROUP or sum((kept | own).values()) > _MAX_KEPT_BYTES:
            yield group
            group, kept = [], {}
        group.append(member)
        kept |= own
    if group:
        yield group


def _as_member(row: Row, task: Task) -> _Member | None:
    """Note which files a check reads, or return None unless each of its tensors has one."""
    keys: dict[Source, Hashable] = {}
    sizes: dict[Hashable, int] = {}
    largest: list[Hashable] = []
    for side in task.arguments[0]:
        for each in _tensors(side):
            if each.file is None:
                return None
            keys[each.file] = key = content_key(each.file)
            sizes[key] = math.prod(each.tensor.shape) * dtype_of(each.tensor).size
        arguments = [keys[each.file] for each in tensors_of(side.arguments) if each.file]
        largest += [max(arguments, key=sizes.__getitem__)] if arguments else []
    return _Member(row, task, keys, sizes, tuple(largest))


def _tensors(side: SideCall) -> list[Recorded]:
    return [each for each in (side.checked, side.gradient, side.result, *tensors_of(side.arguments)) if each]

"""A dump that is open in the shell, with the bench's calls beside its own if there is a bench."""

import difflib
import fnmatch
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from msprobe.ascend.compare.operator_records import OperatorTable, OperatorValue
from msprobe.ascend.compare.operator_request import with_operator_options
from msprobe.ascend.files.dump_names import in_file_names
from msprobe.comparison.measure.rows import source_of
from msprobe.comparison.measure.tensor_pairs import open_side
from msprobe.comparison.request import Request
from msprobe.comparison.results import CallPair, Row, Summary
from msprobe.core.errors import UserError
from msprobe.core.pools.pool import WorkerPool
from msprobe.dump.frames import parse_frame
from msprobe.dump.model import Content, Malformed, Role, Tensor, Value
from msprobe.dump.read.describe_files import statistics_of
from msprobe.inspection.opening import Opened
from msprobe.pipeline.stages import pairing_for


class OpenDump:
    def __init__(
        self, target: Path, bench: Path | None, ranks: Collection[int], steps: Collection[int], fusion: Path | None
    ) -> None:
        request = with_operator_options(Request(target, bench or target, ranks, steps), (fusion, None, None))
        pairing = pairing_for(request)
        pairs = pairing.plan.pairs
        first = next((pair for pair in pairs if pair.target and pair.bench), pairs[0])
        with WorkerPool() as pool:
            self.table, dumps = pairing.pair_calls(first, pool)
        if dumps is None:
            pairing.finish(Summary())  # it raises with the remedy, if there is one
            raise UserError(self.table.absent[-1], remedy="choose another with --step and --rank")
        self.has_bench, self.others = bench is not None, len(pairs) - 1
        self.damage = [dump.damage for dump in dumps[: 1 + self.has_bench] if dump.damage]
        self._dumps = dumps

    @cached_property
    def calls(self) -> dict[str, CallPair]:
        return {pair.target.name: pair for pair in self.table.calls}

    @cached_property
    def rows(self) -> dict[str, Row]:
        return {row.target.name: row for row in self.table.rows()}

    def matching(self, pattern: str) -> Iterator[CallPair]:
        """Yield the calls whose names hold `pattern` in any letter case, or fit it as a pattern with `*`."""
        pattern = pattern.lower()
        for name, pair in self.calls.items():
            if pattern in name.lower() or fnmatch.fnmatchcase(name.lower(), pattern):
                yield pair

    def searching(self, text: str) -> Iterator[tuple[CallPair, str]]:
        """Yield each call that mentions the text, with the first of its facts that does."""
        text = text.lower()
        for pair in self.table.calls:
            if fact := next((fact for fact in _searchable_facts(pair) if text in fact.lower()), None):
                yield pair, fact

    def call(self, name: str) -> CallPair:
        """Return the one call that a name, a part of one, or the name of a row stands for."""
        if pair := self._find_call(name):
            return pair
        owners = (pair for pair in self.table.calls if any(row.target.name == name for row in pair.rows))
        found = list(owners) or list(self.matching(name))
        if len(found) == 1:
            return found[0]
        near = [pair.target.name for pair in found[:4]] or difflib.get_close_matches(name, list(self.calls)[:20_000])
        cause = f"{len(found):,} calls fit {name}" if found else f"the dump has no call {name}"
        raise UserError(cause, remedy=f"name one such as {', '.join(near)}" if near else "list shows them all")

    def row(self, name: str) -> Row | None:
        """Find a row by its name, or by that of its call, which stands for its first output."""
        pair = self._find_call(name)
        outputs = (row for row in pair.rows if row.target.role is Role.OUTPUT) if pair else ()
        return self.rows.get(name) or next(iter(outputs), None)

    def _find_call(self, name: str) -> CallPair | None:
        """Find a call by its exact name. Without its graph, an Ascend operator goes by the name of its file."""
        spellings = [name, f"{name}.forward"]
        if isinstance(self.table, OperatorTable):
            spellings.append(in_file_names(name))
        return next(filter(None, map(self.calls.get, spellings)), None)

    def content(self, value: Value) -> Content:
        """Return a value's description. An Ascend dump has no statistics, so they are computed now."""
        tensor = value.content
        if type(value) is OperatorValue and value.opener and type(tensor) is Tensor and 0 not in tensor.shape:
            return Tensor(tensor.dtype, tensor.shape, *statistics_of(value.opener()))
        return tensor

    def tensor(self, row: Row, is_bench: bool) -> Opened:
        side, value = "bench" if is_bench else "target", row.bench if is_bench else row.target
        if value is None or (is_bench and not self.has_bench):
            raise UserError(f"no bench is open that has {row.target.name}", "open TARGET BENCH, or name a file with -g")
        if isinstance(value.content, Malformed):
            raise UserError(f"cannot read {value.name}: {value.content.reason}", value.content.remedy)
        source = source_of(self._dumps[is_bench], value)
        if source is None:
            remedy = 'show prints what there is; the task "tensor" records the elements'
            raise UserError(f"the {side} has no tensor file for {value.name}", remedy)
        return Opened(value.name, open_side(side, *source).stored)


def _searchable_facts(pair: CallPair) -> Iterator[str]:
    call = pair.target
    yield call.name
    if call.parent:
        yield f"in {call.parent}"
    for value in call.values:
        if type(tensor := value.content) is Tensor:
            yield f"{value.slot}: {tensor.dtype} {list(tensor.shape)}"
            yield from (f"{value.slot}: holds {x}" for x in (tensor.max, tensor.min) if x is not None and x - x != 0)
    yield from (str(parse_frame(frame) or frame) for frame in call.stack)

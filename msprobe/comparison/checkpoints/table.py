"""From two checkpoints to two dumps with a call for each weight, and to the table that pairs these calls."""

import re
from collections import defaultdict
from collections.abc import Iterator

from msprobe.comparison.alignment.renaming import Usage
from msprobe.comparison.checkpoints.descriptions import Descriptions
from msprobe.comparison.checkpoints.fused import pair_fused_with_parts, split_if_ordered_differently, unstack_experts
from msprobe.comparison.checkpoints.names import Spelling, pair_by_mapping, pair_by_names
from msprobe.comparison.checkpoints.other_forms import pair_tied_weights, trim_padded_vocabularies
from msprobe.comparison.checkpoints.pairs import SIDES, Named, WeightPairs
from msprobe.comparison.checkpoints.replicas import Drifts, join_possible_shards, measure_drifts
from msprobe.comparison.checkpoints.stored_weight import StoredWeight
from msprobe.comparison.checkpoints.two_runs import TWO_RUNS_NOTE, seem_to_be_of_two_runs
from msprobe.comparison.results import CallPair, Row, Table
from msprobe.config.mappings import Matching
from msprobe.core.dtypes import coarser
from msprobe.core.pools.pool import Pool
from msprobe.core.text import counted, first_few, natural_order
from msprobe.dump.model import BareValue, Call, Constant, Dump, Format, Mode, Phase, Role, Value
from msprobe.formats.checkpoints.contents import Checkpoint, Plain, names_a_parameter
from msprobe.formats.checkpoints.pieces import JoinedTensor
from msprobe.formats.stored import NotLoaded

# A model computes these from its settings, and only some versions of it save them.
_DERIVED = re.compile(r"\b(inv_freq|position_ids|masked_bias|(cos|sin)_cached|num_batches_tracked|causal_mask)$")


def pair_checkpoints(
    table: Table, checkpoints: tuple[Checkpoint, Checkpoint], matching: Matching, usage: Usage, pool: Pool
) -> tuple[Dump, Dump]:
    """Fill the table with a call for each weight, and for each entry of the training state that both sides have."""
    descriptions = Descriptions(pool)
    pairs = _pair_weights(checkpoints, matching, usage, descriptions)
    table.absent += [text for side in checkpoints for text in side.damage]
    table.summary.layouts = [
        f"{name}: {side.form}; {counted(len(side.weights), 'tensor')}"
        for name, side in zip(SIDES, checkpoints, strict=True)
    ]
    builder = _TableBuilder(table, pairs, descriptions)
    if pairs.paired:
        builder.add_weights(pool)
        builder.add_state()
    elif not table.absent:
        table.absent.append(_describe_other_names(checkpoints))
    table.summary.unmatched += pairs.unchecked
    notes = [*_describe_casts(pairs), *pairs.notes, *(note for side in checkpoints for note in side.notes)]
    if checkpoints[0].path.samefile(checkpoints[1].path):
        notes.insert(0, f"target and bench are the same checkpoint, {checkpoints[0].path}")
    table.summary.notes += dict.fromkeys(notes)
    return builder.dumps


def _pair_weights(
    checkpoints: tuple[Checkpoint, Checkpoint], matching: Matching, usage: Usage, descriptions: Descriptions
) -> WeightPairs:
    pairs = WeightPairs.unpaired(*checkpoints)
    unstack_experts(pairs)
    spelling = Spelling(pairs, matching.module_names)
    pair_by_mapping(pairs, matching, usage)
    pair_by_names(pairs, spelling)
    if all(len(alone) == len(side.weights) == 1 for alone, side in zip(pairs.alone, checkpoints, strict=True)):
        pairs.pair(*pairs.alone[0], *pairs.alone[1])  # named outright, so they pair whatever they are called
    split_if_ordered_differently(pairs, spelling)
    pair_fused_with_parts(pairs, spelling)
    if not any(side.damage for side in checkpoints):  # else the partner may be in the part that is missing
        pair_tied_weights(pairs, spelling, descriptions)
    trim_padded_vocabularies(pairs, spelling, descriptions)
    join_possible_shards(pairs)
    return pairs


class _TableBuilder:
    def __init__(self, table: Table, pairs: WeightPairs, descriptions: Descriptions) -> None:
        self._table, self._pairs, self._descriptions = table, pairs, descriptions
        target, bench = (
            Dump(side.path, Mode.TENSOR, [], side.path, "", format=Format.LOOSE) for side in pairs.checkpoints
        )
        self.dumps = target, bench
        self._drifts: list[Drifts] = []
        self._may_be_computed = False
        table.bench_calls = bench.calls

    def add_weights(self, pool: Pool) -> None:
        pairs = self._pairs
        for side, name in enumerate(SIDES):
            weights = [pair[side].weight for pair in pairs.paired]
            self._drifts.append(measure_drifts(weights, name, pool, self._table.absent))
        alone = [(side, own) for side in (0, 1) for own in self._without_derived_buffers(side)]
        named = [*(each for pair in pairs.paired for each in pair), *(own for _, own in alone)]
        self._descriptions.compute(each.tensor for each in named)
        if seem_to_be_of_two_runs(pairs, self._descriptions):
            pairs.notes.insert(0, TWO_RUNS_NOTE)
            self._may_be_computed = all(side.is_bare for side in pairs.checkpoints)
        rows = [Row(self._value(0, target), self._value(1, bench)) for target, bench in pairs.paired]
        rows += filter(None, (self._lone_row(side, own) for side, own in alone))
        for row in sorted(rows, key=lambda row: natural_order(row.target.name)):
            self._add_row(row)

    def add_state(self) -> None:
        """Add what both sides have of it. If only one side has any, its weights were all that could be meant."""
        states = [side.state for side in self._pairs.checkpoints]
        shared = [name for name in states[0] if name in states[1]]
        entries = (state[name] for state in states for name in shared)
        self._descriptions.compute(entry for entry in entries if isinstance(entry, JoinedTensor))
        for name in shared:
            target, bench = (state[name] for state in states)
            if unread := [entry for entry in (target, bench) if isinstance(entry, NotLoaded)]:
                self._pairs.unchecked.append(f"{name} was not compared: {unread[0].reason}")
            else:
                self._add_row(Row(self._state_value(0, name, target), self._state_value(1, name, bench)))
        for side, state in enumerate(states):
            if own := [name for name in state if name not in states[1 - side]]:
                text = f"beside its weights, only the {SIDES[side]} has {first_few(own, 3)}"
                (self._pairs.unchecked if shared else self._pairs.notes).append(text)

    def _without_derived_buffers(self, side: int) -> list[Named]:
        alone = self._pairs.alone[side]
        derived = {name: None for name, own in alone.items() if _is_derived(own)}
        if derived:
            listed = first_few(list(derived), 2)
            self._pairs.notes.append(f"only the {SIDES[side]} saved buffers that a model computes itself: {listed}")
        return [own for name, own in alone.items() if name not in derived]

    def _lone_row(self, side: int, own: Named) -> Row | None:
        """Return the row of a weight without a partner. One of the bench has a row only if the target must have it."""
        value = self._value(side, own)
        value.is_required = _belongs_to_a_model(own) and not self._pairs.checkpoints[1 - side].damage
        if side and value.is_required:
            return Row(StoredWeight(own.name, "", Role.OUTPUT, None), value)
        if not value.is_required:
            self._pairs.unchecked.append(f"only the {SIDES[side]} has {own.name}")
        self._table.bench_only_rows += side
        return None if side else Row(value, None)

    def _add_row(self, row: Row) -> None:
        bench = self._add_call(1, row.bench) if row.bench else None
        self._table.calls.append(CallPair(self._add_call(0, row.target), bench, [row], []))

    def _add_call(self, side: int, value: Value) -> Call:
        calls = self.dumps[side].calls
        calls.append(Call(value.name, "Saved", len(calls), Phase.SAVED, [value]))
        return calls[-1]

    def _value(self, side: int, named: Named) -> StoredWeight:
        tensor, drift = named.tensor, self._drifts[side].get(named.weight.replicas)
        content, file = self._descriptions[tensor], self._file_of(side, tensor)
        value = StoredWeight(named.name, "", Role.OUTPUT, content, file, key=named.name, opener=tensor)
        value.drift, value.fused_name = drift, named.fused_name
        value.may_be_computed = self._may_be_computed
        return value

    def _state_value(self, side: int, name: str, entry: JoinedTensor | Plain) -> BareValue:
        if not isinstance(entry, JoinedTensor):
            return BareValue(name, "", Role.OUTPUT, Constant(type(entry).__name__, entry))
        file = self._file_of(side, entry)
        return BareValue(name, "", Role.OUTPUT, self._descriptions[entry], file, key=name, opener=entry)

    def _file_of(self, side: int, tensor: JoinedTensor) -> str:
        return tensor.files[0] if len(tensor.files) == 1 else str(self.dumps[side].path)


def _belongs_to_a_model(own: Named) -> bool:
    """Say whether it is surely no step count, loss or list of losses that was saved beside the weights."""
    axes = len(own.tensor.shape)
    return names_a_parameter(own.name) or axes > 1 or (axes == 1 and "." in own.name)


def _is_derived(own: Named) -> bool:
    is_causal_mask = own.name.endswith(".bias") and own.tensor.shape[:2] == (1, 1) and len(own.tensor.shape) == 4
    return is_causal_mask or _DERIVED.search(own.name) is not None


def _describe_other_names(checkpoints: tuple[Checkpoint, Checkpoint]) -> str:
    target, bench = (first_few(list(side.weights), 2) or "no weights" for side in checkpoints)
    return (
        f"nothing was compared, since no weight has a partner: the target has {target}, and the bench {bench}; "
        "say which names mean the same with --module_names"
    )


def _describe_casts(pairs: WeightPairs) -> Iterator[str]:
    casts: defaultdict[tuple[int, str, str], list[str]] = defaultdict(list)
    for pair in pairs.paired:
        dtypes = [each.tensor.dtype for each in pair]
        if dtypes[0] != dtypes[1] and not any(dtype.is_exact for dtype in dtypes):
            side = dtypes.index(coarser(*dtypes))
            casts[side, dtypes[side].name, dtypes[1 - side].name].append(pair[side].name)
    for (side, narrow, wide), names in casts.items():
        listed = f": {first_few(sorted(names, key=natural_order), 3)}" if len(names) < len(pairs.paired) else ""
        weights = counted(len(names), "weight")
        yield f"the {SIDES[side]} has {weights} rounded to {narrow}, where the {SIDES[1 - side]} has {wide}{listed}"

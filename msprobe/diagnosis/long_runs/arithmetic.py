"""What two monitored runs show of their arithmetic: how coarsely they round, and whether rounding can tip a tie."""

from typing import NamedTuple

from msprobe.comparison.long_runs.rank_pairs import Column, RankPair
from msprobe.core.dtypes import DTYPES, FLOAT32, find_dtype
from msprobe.diagnosis.tolerances import TF32_EPSILON
from msprobe.dump.curves.model import Description, Quantity
from msprobe.dump.tf32 import tf32_kinds
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of_node

_CAST_NODE = "ToCopyBackward"
# The graph behind these does not show what they compute.
_OPAQUE_NODES = frozenset(
    {"CompiledFunctionBackward", "CheckpointFunctionBackward", "CheckpointWithoutOutputFunctionBackward"}
)


class Arithmetic(NamedTuple):
    epsilon: float  # of the coarsest dtype that either side computes in
    has_kinks: bool  # such as ReLU: an input near zero may have its gradient on one side only
    has_choices: bool  # such as a router's top-k: a close second may win on one side
    after_choices: frozenset[str] | None  # the modules whose outputs are the first after a choice, if that is known


def find_arithmetic(pair: RankPair) -> Arithmetic:
    sides = pair.target.description, pair.bench.description
    epsilons = [FLOAT32.epsilon, *(epsilon_of(column) for column in pair.columns if _is_computed(column))]
    epsilons += [(find_dtype(each.dtype) or FLOAT32).epsilon for side in sides for _, each in side.changes]
    if any(tf32_kinds((side.setup or {}).get("environment")) for side in sides):
        epsilons.append(TF32_EPSILON)
    outputs = pair.span(Quantity.OUTPUT)
    # Casts that both sides make between modules may be to any dtype. One that a single side makes is to be found.
    may_cast = (all if outputs.stop - outputs.start > 1 else any)(map(_may_cast, sides))
    if may_cast and max(epsilons) < TF32_EPSILON:
        epsilons.append(DTYPES["bfloat16"].epsilon)
    families = {family_of_node(node) for side in sides for node in side.backward_nodes or ()}
    has_choices, places = Family.SELECTION in families, [side.after_choices for side in sides if side.after_choices]
    has_kinks = has_choices or Family.KINK in families or any(map(_is_opaque, sides))
    return Arithmetic(max(epsilons), has_kinks, has_choices, frozenset().union(*places) if places else None)


def epsilon_of(column: Column) -> float:
    return max((find_dtype(channel.dtype) or FLOAT32).epsilon for channel in column if channel)


def _is_computed(column: Column) -> bool:
    return column.channel.key.quantity is not Quantity.STATE


def _may_cast(side: Description) -> bool:
    return _is_opaque(side) or _CAST_NODE in (side.backward_nodes or ())


def _is_opaque(side: Description) -> bool:
    return not side.backward_nodes or not _OPAQUE_NODES.isdisjoint(side.backward_nodes)

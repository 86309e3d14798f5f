"""What two monitored runs show of their arithmetic: how coarsely they round, and whether rounding can tip a tie."""

from typing import NamedTuple

from msprobe.comparison.long_runs.rank_pairs import Column, RankPair
from msprobe.core.dtypes import DTYPES, FLOAT32, find_dtype
from msprobe.diagnosis.tolerances import TF32_EPSILON
from msprobe.dump.curves.model import COMPILED_NODE, Graph, Quantity
from msprobe.dump.tf32 import tf32_kinds
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of_node

_CAST_NODE = "ToCopyBackward"
_SOFTMAX_NODES = frozenset({"LogSoftmaxBackward", "BinaryCrossEntropyWithLogitsBackward", "LogSigmoidBackward"})
# The graph behind these does not show what they compute.
_CHECKPOINT_NODES = frozenset({"CheckpointFunctionBackward", "CheckpointWithoutOutputFunctionBackward"})


class Arithmetic(NamedTuple):
    epsilon: float  # of the coarsest dtype that either side computes in
    has_kinks: bool  # such as ReLU: an input near zero may have its gradient on one side only
    has_choices: bool  # such as a router's top-k: a close second may win on one side
    has_softmax: bool  # in its loss: that turns an absolute error of the logits into a relative one
    after_choices: frozenset[str]  # the modules whose outputs are the first after a choice, or none if that is unknown
    ahead_of_kinks: frozenset[str]  # the parameters whose gradients are known to pass no kink on either side


def find_arithmetic(pair: RankPair) -> Arithmetic:
    graphs = pair.target.description.graph, pair.bench.description.graph
    joined = Graph.join(graphs)
    families = set(map(family_of_node, joined.nodes))
    has_choices = Family.SELECTION in families
    is_opaque = COMPILED_NODE in joined.nodes or any(map(_is_partly_unknown, graphs))
    has_kinks = has_choices or Family.KINK in families or is_opaque
    ahead_of_kinks = frozenset() if has_choices else graphs[0].ahead_of_kinks & graphs[1].ahead_of_kinks
    has_softmax = not _SOFTMAX_NODES.isdisjoint(joined.nodes)
    return Arithmetic(
        _coarsest_epsilon(pair), has_kinks, has_choices, has_softmax, joined.after_choices, ahead_of_kinks
    )


def epsilon_of(column: Column) -> float:
    return max(epsilon_of_dtype(channel.dtype) for channel in column if channel)


def _coarsest_epsilon(pair: RankPair) -> float:
    sides = pair.target.description, pair.bench.description
    channels = [channel for column in pair.columns for channel in column if channel]
    channels += [channel for side in sides for _, channel in side.changes]
    dtypes = {each.dtype for each in channels if each.key.quantity is not Quantity.STATE}  # a state is only stored
    dtypes = dtypes.union(["float32"], *(side.graph.compiled_dtypes for side in sides))
    epsilon = max(map(epsilon_of_dtype, dtypes))
    if any(tf32_kinds((side.setup or {}).get("environment")) for side in sides):
        epsilon = max(epsilon, TF32_EPSILON)
    outputs = pair.span(Quantity.OUTPUT)
    # Casts that both sides make between modules may be to any dtype. One that a single side makes is to be found.
    may_cast = (all if outputs.stop - outputs.start > 1 else any)(_may_cast(side.graph) for side in sides)
    return DTYPES["bfloat16"].epsilon if may_cast and epsilon < TF32_EPSILON else epsilon


def epsilon_of_dtype(name: str) -> float:
    return (find_dtype(name) or FLOAT32).epsilon


def _may_cast(graph: Graph) -> bool:
    hides_dtypes = COMPILED_NODE in graph.nodes and not graph.compiled_dtypes
    return hides_dtypes or _is_partly_unknown(graph) or _CAST_NODE in graph.nodes


def _is_partly_unknown(graph: Graph) -> bool:
    return not graph.nodes or not _CHECKPOINT_NODES.isdisjoint(graph.nodes)

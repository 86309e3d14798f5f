"""Sentences on how a side was put together, and on what the two sides' tokens have in common."""

from collections.abc import Iterator

from msprobe.comparison.arrange.rank_runs import SideRun
from msprobe.comparison.arrange.shards.layout import Cut
from msprobe.comparison.arrange.tokens.assign import Tokens
from msprobe.comparison.arrange.tokens.matching import Fork
from msprobe.core.text import as_ranges, counted

_CUTS = {
    Cut.AXIS: "weights split over ranks",
    Cut.FEATURES: "activations split by features",
    Cut.TOKENS: "activations split by tokens",
    Cut.ZIGZAG: "activations split by tokens",
    Cut.SEQUENCES: "activations split by sequences",
    Cut.SUM: "partial sums",
}


def describe_side(side: SideRun, cuts: set[Cut], tokens: Tokens) -> str:
    """Return a sentence such as `target: ranks 0-3; 2 pipeline stages; 34 tokens in 2 batches; partial sums`."""
    ranks = sorted({stage.rank for stage in side.stages})
    noun = "token" if any(grid.has_token_axis for within in side.passes for grid in within.grids.values()) else "sample"
    passes = max(len(stage.passes) for stage in side.stages)
    facts = [
        as_ranges("rank", ranks) if len(ranks) > 1 else "one process",
        *_describe_parallelism(side, len(ranks)),
        f"{counted(len(tokens.ids), noun)} from {counted(passes, 'pass', 'passes')}"
        + " of each rank" * (len(ranks) > 1),
        *([f"a loss scale of {side.loss_scale:g}"] if side.loss_scale != 1 else []),
        *dict.fromkeys(text for cut, text in _CUTS.items() if cut in cuts),
    ]
    return f"{side.name}: {'; '.join(facts)}"


def describe_fork(fork: Fork, tokens: Tokens) -> str:
    where = f" of sequence {fork.sequence}" if tokens.sequences.any() or fork.sequence else ""
    return (
        f"generated token {fork.generated:,}{where} is the first that differs: {fork.ids[0]} against {fork.ids[1]}; "
        "the tokens before it were compared"
    )


def describe_leftovers(tokens: Tokens) -> Iterator[str]:
    for name, leftover in zip(("target", "bench"), tokens.leftovers, strict=True):
        if leftover:
            yield f"only the {name} has {counted(leftover[0], 'token')} of {counted(leftover[1], 'sequence')}"


def _describe_parallelism(side: SideRun, rank_count: int) -> Iterator[str]:
    stages = max(stage.depth for stage in side.stages) + 1
    if stages > 1:
        yield f"{stages} pipeline stages"
    if (size := side.data_parallel_size) > 1:
        yield f"the batch split {size} ways"
    first_ranks = {stage.rank for stage in side.stages if stage.source is None}
    if rank_count > 1 and len(first_ranks) > size:
        yield f"{len(first_ranks) // size} ranks working on the same tokens"
    if any(part.placement for stage in side.stages for call in stage.gradients for part in call.parts):
        yield "shards placed as recorded"

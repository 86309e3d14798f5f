"""Equal weights in another form: tied weights that one side stores once, and a vocabulary that one side pads."""

import re
from collections import defaultdict

from msprobe.comparison.checkpoints.descriptions import Descriptions
from msprobe.comparison.checkpoints.names import Spelling
from msprobe.comparison.checkpoints.pairs import SIDES, Named, WeightPairs
from msprobe.dump.model import Tensor

_BY_TOKEN = re.compile(r"\b(embed_tokens|lm_head|wte|shared|tok_embeddings|embed_in|embed_out)\.(weight|bias)$")
_MAX_PADDING = 128 * 16  # Megatron pads to a multiple of 128 rows on each tensor parallel rank
_PADDED_MULTIPLE = 8


def pair_tied_weights(pairs: WeightPairs, spelling: Spelling, descriptions: Descriptions) -> None:
    """Give a lone weight the partner of the weight that it is tied to. Comparing the two then confirms the tie."""
    _pair_head_with_embedding(pairs, spelling)
    for side, alone in enumerate(pairs.alone):
        shapes = {each.tensor.shape for each in alone.values()}
        candidates = [pair for pair in pairs.paired if pair[side].tensor.shape in shapes]
        descriptions.compute(each.tensor for each in (*alone.values(), *(pair[side] for pair in candidates)))
        by_statistics = defaultdict(list)
        for pair in candidates:
            by_statistics[descriptions[pair[side].tensor]].append(pair)
        for own in list(alone.values()):
            twins = by_statistics[descriptions[own.tensor]]
            if tied := next((pair for pair in twins if _is_tied(own, pair[side], descriptions)), None):
                pairs.add(side, alone.pop(own.name), tied[1 - side])
                pairs.notes.append(f"the {SIDES[side]}'s {own.name} is tied to {tied[side].name}")


def trim_padded_vocabularies(pairs: WeightPairs, spelling: Spelling, descriptions: Descriptions) -> None:
    for pair in pairs.paired:
        shapes = [each.tensor.shape for each in pair]
        is_by_token = any(_BY_TOKEN.search(spelling.usual(side, pair[side].name)) for side in (0, 1))
        if not (is_by_token and all(shapes)) or shapes[0] == shapes[1] or shapes[0][1:] != shapes[1][1:]:
            continue
        side = int(shapes[1][0] > shapes[0][0])
        longer, checkpoint, kept, rows = pair[side], pairs.checkpoints[side], shapes[1 - side][0], shapes[side][0]
        if kept < min(filter(None, (each.vocabulary for each in pairs.checkpoints)), default=1):
            continue  # real tokens are missing
        padding = descriptions[longer.tensor.rows(kept, rows)]
        is_constant = type(padding) is Tensor and padding.max == padding.min
        if not is_constant and (rows % _PADDED_MULTIPLE or rows - kept >= _MAX_PADDING):
            continue
        pair[side] = longer.with_tensor(longer.tensor.rows(0, kept))
        where = f"rows {kept}:{rows} of the {SIDES[side]}'s {longer.name}"
        if is_constant or checkpoint.pads_vocabulary:
            pairs.notes.append(f"{where} pad its vocabulary, and were left out")
        else:
            pairs.unchecked.append(f"{where} have no partner: they pad its vocabulary, or the other side lacks tokens")


def _pair_head_with_embedding(pairs: WeightPairs, spelling: Spelling) -> None:
    """Of two tied weights, each side may have kept another."""
    by_token = [
        [name for name in checkpoint.weights if _BY_TOKEN.search(spelling.usual(side, name)) and "weight" in name]
        for side, checkpoint in enumerate(pairs.checkpoints)
    ]
    if all(len(names) == 1 and names[0] in alone for names, alone in zip(by_token, pairs.alone, strict=True)):
        pairs.pair(by_token[0][0], by_token[1][0])


def _is_tied(own: Named, other: Named, descriptions: Descriptions) -> bool:
    """Say whether two weights with equal statistics are one. Fresh norms and cloned layers are merely equal."""
    described = descriptions[own.tensor]
    is_constant = type(described) is not Tensor or described.max == described.min
    is_in_another_layer = re.sub("[0-9]+", "", own.name) == re.sub("[0-9]+", "", other.name)
    return own.tensor == other.tensor or not (is_constant or is_in_another_layer)

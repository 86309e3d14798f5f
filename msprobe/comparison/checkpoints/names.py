"""Which weights of two checkpoints have the same name, apart from wrappers, prefixes and another library's words."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from msprobe.comparison.alignment.renaming import MappingEntry, Usage
from msprobe.comparison.checkpoints.pairs import WeightPairs
from msprobe.config.mappings import Matching
from msprobe.config.module_names import ModuleNames
from msprobe.dump.names import without_wrappers
from msprobe.formats.checkpoints.megatron_names import without_transformer_engine

# Hugging Face saves Mixtral's experts under other names than its modules have.
_STORED_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_MAX_PREFIX_NAMES = 3


class Spelling:
    """Gives each side's weights the names that Hugging Face's Llama would have for them."""

    def __init__(self, pairs: WeightPairs, names: ModuleNames) -> None:
        self.names = names._replace(names={**_STORED_NAMES, **names.names})
        self._prefixes = ("", "")
        self._prefixes = self._find_prefixes(pairs)

    def usual(self, side: int, name: str) -> str:
        return self.names.usual_path(without_transformer_engine(without_wrappers(name))).removeprefix(
            self._prefixes[side]
        )

    def _find_prefixes(self, pairs: WeightPairs) -> tuple[str, str]:
        """Return the beginnings, such as `state_dict.net.`, without which most names are the same on both sides."""
        by_rest: tuple[defaultdict[str, list[str]], ...] = defaultdict(list), defaultdict(list)
        for side, names in enumerate(pairs.alone):
            for name in names:
                for prefix, rest in _splits(self.usual(side, name)):
                    by_rest[side][rest].append(prefix)
        shared = Counter(
            (own, other) for rest, prefixes in by_rest[0].items() for own in prefixes for other in by_rest[1][rest]
        )
        best = max(shared, key=lambda each: (shared[each], -len("".join(each))), default=("", ""))
        return best if shared[best] > 2 * shared["", ""] else ("", "")


def pair_by_mapping(pairs: WeightPairs, matching: Matching, usage: Usage) -> None:
    for own, other in matching.rows.items():
        if own in pairs.alone[0]:
            usage[MappingEntry("data_mapping", own)] = other is None or other in pairs.alone[1]
            if other is None:
                del pairs.alone[0][own]
                pairs.unchecked.append(f"the data mapping leaves {own} without a partner")
            elif other in pairs.alone[1]:
                pairs.pair(own, other)


def pair_by_names(pairs: WeightPairs, spelling: Spelling) -> None:
    """Try the most exact spelling first. A spelling that two weights of one side share pairs neither."""
    spellings: list[Callable[[int, str], str]] = [
        lambda _, name: name,
        lambda _, name: without_wrappers(name),
        spelling.usual,
    ]
    for spell in spellings:
        own, other = (by_unique_spelling(pairs.alone[side], side, spell) for side in (0, 1))
        for spelled in sorted(own.keys() & other.keys()):
            pairs.pair(own[spelled], other[spelled])


def by_unique_spelling(names: Iterable[str], side: int, spell: Callable[[int, str], str]) -> dict[str, str]:
    spelled = {name: spell(side, name) for name in names}
    counts = Counter(spelled.values())
    return {spelling: name for name, spelling in spelled.items() if counts[spelling] == 1}


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to take a prefix off. It holds no number, since layers must not pair with other layers."""
    parts = name.split(".")
    for count in range(min(_MAX_PREFIX_NAMES + 1, max(len(parts) - 1, 1))):
        if count and parts[count - 1].isdecimal():
            return
        yield "".join(f"{part}." for part in parts[:count]), ".".join(parts[count:])

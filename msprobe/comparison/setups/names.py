"""Pairing the names of two runs' settings. Names that are merely alike are never paired."""

import re
from collections import Counter
from collections.abc import Callable, Collection

_SYNONYMS = {
    synonym: names[0]
    for names in (
        ("lr", "learning_rate", "learningrate"),
        ("batch_size", "batch", "bs"),
        ("epochs", "epoch", "num_epochs", "max_epochs", "num_train_epochs"),
        ("weight_decay", "wd", "weightdecay"),
        ("dropout", "dropout_rate", "drop_rate"),
        ("dtype", "torch_dtype"),
        ("nccl_deterministic", "hccl_deterministic"),
        ("nccl_algo", "hccl_algo"),
        ("cuda_launch_blocking", "ascend_launch_blocking"),
    )
    for synonym in names
}


def plain_name(name: str) -> str:
    """Return a name in lower case, with `_` between its words, `.` between its parts, and no leading dashes."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.lstrip("-$"))
    return spaced.lower().replace("-", "_").replace("/", ".")


def pair_names(target: Collection[str], bench: Collection[str]) -> list[tuple[str | None, str | None]]:
    """Pair each name with the other side's name for that setting, or with None. The target's order is kept."""
    partners = {name: name for name in target if name in bench}
    for key in (plain_name, _with_usual_word, _last_part):
        taken, theirs = set(partners.values()), _by_unique(key, bench)
        for shared, name in _by_unique(key, target).items():
            other = theirs.get(shared)
            if other is not None and name not in partners and other not in taken and _may_be_one(name, other):
                partners[name] = other
    taken = set(partners.values())
    return [*((name, partners.get(name)) for name in target), *((None, name) for name in bench if name not in taken)]


def _by_unique(key: Callable[[str], str], names: Collection[str]) -> dict[str, str]:
    counts = Counter(map(key, names))
    return {key(name): name for name in names if counts[key(name)] == 1}


def _with_usual_word(name: str) -> str:
    parent, dot, last = plain_name(name).rpartition(".")
    return parent + dot + _SYNONYMS.get(last, last)


def _last_part(name: str) -> str:
    return _with_usual_word(name).rpartition(".")[2]


def _may_be_one(name: str, other: str) -> bool:
    """Say whether one name ends in the other. `--lr` may be `optim.lr`, but `actor.lr` is not `critic.lr`."""
    shorter, longer = sorted((f".{_with_usual_word(each)}" for each in (name, other)), key=len)
    return longer.endswith(shorter)

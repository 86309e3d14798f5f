"""What a reader finds in a checkpoint, whatever its format."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msprobe.formats.checkpoints.pieces import JoinedTensor
from msprobe.formats.stored import Members, NotLoaded, StoredTensor

_PARAMETER = re.compile(r"(^|[._])(weight|bias)$|(^|\.)weight_\w+$")
# These begin the keys under which trainers save all that is not the model.
_TRAINING_STATE = re.compile(r"(^|_)(optim\w*|opt|sched\w*|scaler|rng|ema|loops|callbacks|dataloader)(_|$)", re.I)

Plain = bool | int | float | str | NotLoaded


class Replica(NamedTuple):
    owner: str  # such as `mp_rank_01`
    tensor: JoinedTensor


class Weight(NamedTuple):
    """A tensor of the model, as one process would hold it."""

    tensor: JoinedTensor
    replicas: tuple[Replica, ...] = ()  # all its copies, if several ranks saved it
    possible_shards: tuple[JoinedTensor, ...] = ()  # by tensor parallel rank, if these may be shards or replicas


class Heads(NamedTuple):
    """How many heads the model's attention has."""

    queries: int
    keys: int

    @classmethod
    def if_valid(cls, queries: object, keys: object) -> "Heads | None":
        is_valid = type(queries) is int and type(keys) is int and 0 < keys <= queries
        return cls(queries, keys) if is_valid else None  # type: ignore[arg-type]


@dataclass(slots=True)
class Checkpoint:
    path: Path
    form: str  # how it is stored, such as `3 safetensors files`
    weights: dict[str, Weight] = field(default_factory=dict)
    state: dict[str, JoinedTensor | Plain] = field(default_factory=dict)  # the optimizer's, counters, and the like
    damage: list[str] = field(default_factory=list)  # a sentence for each part that is missing or cannot be read
    notes: list[str] = field(default_factory=list)
    heads: Heads | None = None
    vocabulary: int | None = None  # its size without padding
    pads_vocabulary: bool = False
    is_bare: bool = False  # only its keys say that it holds weights, so it may as well hold their gradients

    def add(self, name: str, member: JoinedTensor | StoredTensor | Plain) -> None:
        """Keep an entry as a weight or as training state, as its name says."""
        member = JoinedTensor.of(member) if isinstance(member, StoredTensor) else member
        is_state = _is_training_state(name) or is_extra_state(name)
        if isinstance(member, JoinedTensor) and not is_state:
            self.weights[name] = Weight(member)
        elif isinstance(member, NotLoaded) and names_a_parameter(name) and not is_state:
            self.damage.append(f"cannot read {name} in {self.path}: {member.reason}")
        else:
            self.state[name] = member


def names_a_parameter(name: str) -> bool:
    return _PARAMETER.search(name) is not None


def is_extra_state(name: str) -> bool:
    """Say whether it is what a module's `get_extra_state` gave, such as Transformer Engine's float8 history."""
    return "_extra_state" in name


def holds_weights(members: Members) -> bool:
    """Say whether a file's keys are those of a state dict."""
    return any(key and names_a_parameter(key) for key in members)


def _is_training_state(name: str) -> bool:
    """Look at the outer keys only: a model's own buffer may be called `ema_count`, and its own module `scaler`."""
    parts = name.split(".")
    outer = parts[:-2] if names_a_parameter(name) else parts[:-1] or parts
    return any(map(_TRAINING_STATE.search, outer[:2]))

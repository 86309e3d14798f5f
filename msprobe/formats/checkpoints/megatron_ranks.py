"""Megatron's `mp_rank_*` folders: one file for each tensor, pipeline and expert parallel rank."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import TensorFileError, UserError
from msprobe.formats.checkpoints.contents import Checkpoint, Replica, Weight, is_extra_state, names_a_parameter
from msprobe.formats.checkpoints.find import RANK_FOLDER
from msprobe.formats.checkpoints.megatron_names import add_arguments, core_name
from msprobe.formats.checkpoints.pieces import JoinedTensor, concatenated
from msprobe.formats.checkpoints.state_dicts import COPY_AGAIN, list_file
from msprobe.formats.stored import NotLoaded, StoredTensor
from msprobe.formats.tensor_files.pt import read_namespace

_FILE = "model_optim_rng.pt"
_SIZE_ARGUMENTS = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size")
_MAX_RANKS = 1 << 16
_MODEL_KEY = re.compile(r"model([0-9]{0,4})\.(.+)")  # the number is that of a virtual stage's chunk
_LAYER = re.compile(r"(.*?\blayers\.)([0-9]{1,9})(\..+)")
_EXPERT = re.compile(r"(.*\.local_experts\.)([0-9]{1,9})(\..+)")
_SPLIT_AXES = (
    (re.compile(r"\b(linear_(qkv|fc1|q|kv|q_proj|q_up_proj|kv_up_proj)|word_embeddings|output_layer)\.\w+$"), 0),
    (re.compile(r"\blinear_(proj|fc2)\.weight$"), 1),
)
_REPLICATED = re.compile(r"norm\.\w+$|\b(router|position_embeddings)\.\w+$|\blinear_(proj|fc2)\.bias$")
_GATED_ARGUMENTS = ("swiglu", "gated_linear_unit", "quick_geglu", "geglu")


class _Rank(NamedTuple):
    """A rank's coordinates, or the sizes of all three groups."""

    tp: int
    pp: int
    ep: int

    def folder_name(self, sizes: "_Rank") -> str:
        return f"mp_rank_{self.tp:02}" + f"_{self.pp:03}" * (sizes.pp > 1) + f"_{self.ep:03}" * (sizes.ep > 1)


class _Shard(NamedTuple):
    rank: _Rank
    chunk: int
    name: str
    tensor: JoinedTensor


def read_ranks(folder: Path, rank_folders: Sequence[Path]) -> Checkpoint:
    """Put the model together. If any rank cannot be read, the checkpoint has only `damage`, and no weights."""
    arguments = _read_arguments(rank_folders)
    sizes = _find_sizes(folder, rank_folders, arguments)
    checkpoint = Checkpoint(folder, "")
    add_arguments(checkpoint, arguments)
    ranks = [_Rank(tp, pp, ep) for pp, ep, tp in product(range(sizes.pp), range(sizes.ep), range(sizes.tp))]
    shards: list[_Shard] = []
    for rank in ranks:
        try:
            shards += _read_shards(folder / rank.folder_name(sizes) / _FILE, rank)
        except UserError as error:
            checkpoint.damage.append(error.cause)
    chunks = len({shard.chunk for shard in shards})
    facts = {"TP": sizes.tp, "PP": sizes.pp, "VPP": chunks, "EP": sizes.ep}
    listed = ", ".join(f"{name} {size}" for name, size in facts.items() if size > 1 or name == "TP")
    checkpoint.form = f"Megatron's mp_rank folders with {listed}"
    expected = {rank.folder_name(sizes) for rank in ranks}
    checkpoint.damage += [f"{each} is no rank of {listed}" for each in rank_folders if each.name not in expected]
    if arguments.get("num_experts") and arguments.get("expert_tensor_parallel_size") not in (None, sizes.tp):
        checkpoint.damage.append(f"{folder} splits its experts over another size than TP, which msprobe cannot join")
    if checkpoint.damage:
        return checkpoint

    by_name: defaultdict[str, list[_Shard]] = defaultdict(list)
    for shard in _number_experts(_number_layers(shards), arguments.get("num_experts"), sizes.ep):
        by_name[shard.name].append(shard)
    for name, own in by_name.items():
        try:
            checkpoint.weights[name] = _join(own, sizes, _is_gated(name, by_name, arguments))
        except TensorFileError as error:
            checkpoint.damage.append(f"cannot put {name} of {folder} together: {error.cause}")
    return checkpoint


def _read_arguments(rank_folders: Sequence[Path]) -> Mapping[str, object]:
    for folder in rank_folders:
        try:
            return read_namespace(str(folder / _FILE), "args")
        except (TensorFileError, OSError):
            continue  # it is reported when its weights are read
    return {}


def _find_sizes(folder: Path, rank_folders: Sequence[Path], arguments: Mapping[str, object]) -> _Rank:
    """Take the sizes from `args`, since the folders' names cannot show that the last rank is missing."""
    matches = filter(None, (RANK_FOLDER.fullmatch(each.name) for each in rank_folders))
    seen = [max(int(number or 0) for number in field) + 1 for field in zip(*(m.groups() for m in matches), strict=True)]
    stated = [arguments.get(name) for name in _SIZE_ARGUMENTS]
    if stated[1] == 1:  # the second field of a name is then the expert rank
        seen[1:] = 1, seen[1]
    sizes = _Rank(*(size if type(size) is int and size > 0 else own for size, own in zip(stated, seen, strict=True)))
    if sizes.tp * sizes.pp * sizes.ep > _MAX_RANKS:
        raise UserError(f"{folder} claims to have more than {_MAX_RANKS:,} ranks", COPY_AGAIN)
    return sizes


def _read_shards(path: Path, rank: _Rank) -> list[_Shard]:
    shards = []
    for key, member in list_file(path).items():
        match = _MODEL_KEY.fullmatch(key or "")
        if match is None or is_extra_state(match[2]):
            continue
        if isinstance(member, StoredTensor):
            shards.append(_Shard(rank, int(match[1] or 0), core_name(match[2]), JoinedTensor.of(member)))
        elif isinstance(member, NotLoaded) and names_a_parameter(match[2]):
            raise UserError(f"cannot read {key} in {path}: {member.reason}", COPY_AGAIN)
    if not shards:
        raise UserError(f'{path} holds no weights under "model"', COPY_AGAIN)
    return shards


def _number_layers(shards: list[_Shard]) -> list[_Shard]:
    """Give the layers their numbers in the whole model. Each chunk of each stage counts its own from 0."""
    matches = [_LAYER.fullmatch(shard.name) for shard in shards]
    numbers: defaultdict[tuple[str, int, int], set[int]] = defaultdict(set)
    for shard, match in zip(shards, matches, strict=True):
        if match:
            numbers[match[1], shard.chunk, shard.rank.pp].add(int(match[2]))
    earlier: Counter[str] = Counter()
    offsets = {}
    for stage, own in sorted(numbers.items()):  # the model runs through all stages' first chunks, then the second
        stack = stage[0]
        offsets[stage] = 0 if min(own) == earlier[stack] else earlier[stack]  # some forks save the global numbers
        earlier[stack] = offsets[stage] + max(own) + 1
    return [
        _renumbered(shard, match, offsets[match[1], shard.chunk, shard.rank.pp]) if match else shard
        for shard, match in zip(shards, matches, strict=True)
    ]


def _number_experts(shards: list[_Shard], total: object, ranks: int) -> list[_Shard]:
    matches = [_EXPERT.fullmatch(shard.name) for shard in shards]
    seen = max((int(match[2]) + 1 for match in matches if match), default=0)
    on_each_rank = max(seen, total // ranks if type(total) is int else 0)
    return [
        _renumbered(shard, match, shard.rank.ep * on_each_rank) if match else shard
        for shard, match in zip(shards, matches, strict=True)
    ]


def _renumbered(shard: _Shard, match: re.Match[str], offset: int) -> _Shard:
    return shard._replace(name=f"{match[1]}{int(match[2]) + offset}{match[3]}")


def _is_gated(name: str, shards: Mapping[str, list[_Shard]], arguments: Mapping[str, object]) -> bool:
    """Say whether each shard is a gate half and an up half. Then `linear_fc2` takes half as many features."""
    module, found, _ = name.rpartition("linear_fc1.")
    if not found:
        return False
    if second := shards.get(f"{module}linear_fc2.weight"):
        return shards[name][0].tensor.shape[:1] == tuple(2 * size for size in second[0].tensor.shape[1:])
    return any(map(arguments.get, _GATED_ARGUMENTS))


def _join(shards: list[_Shard], sizes: _Rank, is_gated: bool) -> Weight:
    name = shards[0].name
    groups: defaultdict[tuple[int, int, int], list[_Shard]] = defaultdict(list)
    for shard in shards:
        groups[shard.rank.pp, shard.chunk, shard.rank.ep].append(shard)
    if any(len(group) != sizes.tp for group in groups.values()):
        raise TensorFileError(f"not each of the {sizes.tp} tensor parallel ranks holds it once")
    axis = next((axis for pattern, axis in _SPLIT_AXES if pattern.search(name)), None)
    if axis is None:
        replicas = [Replica(shard.rank.folder_name(sizes), shard.tensor) for shard in shards]
    else:
        replicas = [
            Replica(group[0].rank.folder_name(sizes), _join_shards([each.tensor for each in group], axis, is_gated))
            for group in groups.values()
        ]
    is_unknown = axis is None and not _REPLICATED.search(name) and len(shards) > 1
    possible_shards = tuple(shard.tensor for shard in shards) if is_unknown else ()
    return Weight(replicas[0].tensor, tuple(replicas) if len(replicas) > 1 else (), possible_shards)


def _join_shards(tensors: list[JoinedTensor], axis: int, is_gated: bool) -> JoinedTensor:
    if is_gated and len(tensors) > 1 and all(tensor.shape for tensor in tensors):
        gates = [tensor.rows(0, tensor.shape[0] // 2) for tensor in tensors]
        tensors = gates + [tensor.rows(tensor.shape[0] // 2, tensor.shape[0]) for tensor in tensors]
    return concatenated(tensors, axis) if len(tensors) > 1 else tensors[0]

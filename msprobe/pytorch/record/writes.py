"""Which of its arguments an API call writes."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from msprobe.capture.step import listed_results
from msprobe.core.text import words
from msprobe.operators.risk import VIEWS
from msprobe.pytorch.record.api_names import Api
from msprobe.pytorch.record.values import tensors_in

_AUGMENTED = re.compile(r"__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__")
_SCATTERING = words("""
    __setitem__ fill_diagonal_ index_add_ index_copy_ index_fill_ index_put_ index_reduce_ masked_fill_ masked_scatter_
    put_ scatter_ scatter_add_ scatter_reduce_""")
_FUSED_OPTIMIZERS = {"_fused_adam_": 3, "_fused_adamw_": 3, "_fused_adagrad_": 1, "_fused_sgd_": 1}  # lists of states
# By prefix and name: the positions of the running mean and of the switch that has it updated, and that switch's name.
_RUNNING_STATISTICS = {
    ("Functional", "batch_norm"): (1, 5, "training"),
    ("Functional", "instance_norm"): (1, 5, "use_input_stats"),
    ("Torch", "batch_norm"): (3, 5, "training"),
    ("Torch", "native_batch_norm"): (3, 5, "training"),
    ("Torch", "instance_norm"): (3, 5, "use_input_stats"),
}
# A schema says that an argument is written, and not whether it is also read. Kernels' authors say that by its name.
_ONLY_FILLED = words("out output result")
_READS_ITS_OUT = words("npu_apply_adam npu_apply_adam_w npu_bert_apply_adam")
_ADDS_INTO_GRAD = {"npu_matmul_add_fp32": 2, "npu_groupmatmul_add_fp32": 3}  # at these positions; they have no schema


class Write(NamedTuple):
    tensor: torch.Tensor
    is_scattered: bool = False  # only some of its elements are written


class Effects(NamedTuple):
    """What a call does with its arguments."""

    writes: Sequence[Write] = ()
    only_filled: Sequence[int | str] = ()  # the positions and keywords of those that are uninitialized before it
    argument_names: Sequence[str] = ()


_NO_EFFECTS = Effects()


def effects_of(api: Api, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Effects:
    if api.prefix == "MindSpeed" and api.name in _ADDS_INTO_GRAD:
        return Effects(_writes([*args[_ADDS_INTO_GRAD[api.name] :][:1], kwargs.get("grad")]))
    if api.is_custom:
        return _by_schema(api, function, args, kwargs)
    if kwargs.get("out") is not None:
        return Effects(_writes(kwargs["out"]), ["out"])
    if _is_in_place(api.name) or kwargs.get("inplace") is True:
        written = [*args, *kwargs.values()][:1]
        if api.name in _FUSED_OPTIMIZERS:
            written += args[2 : 2 + _FUSED_OPTIMIZERS[api.name]]
        is_scattered = api.name in _SCATTERING and not (api.name == "__setitem__" and _selects_all(args[1]))
        return Effects(_writes(written, is_scattered))
    if api[:2] in _RUNNING_STATISTICS:
        return Effects(_writes(updated_statistics(api.prefix, api.name, args, kwargs)))
    return _NO_EFFECTS


def updated_statistics(prefix: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return the running mean and variance that a call of a norm updates, if any."""
    if (prefix, name) not in _RUNNING_STATISTICS:
        return []
    mean, switch, switch_name = _RUNNING_STATISTICS[prefix, name]
    given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    if not given.get(switch, given.get(switch_name)):
        return []
    return tensors_in([given.get(mean, given.get("running_mean")), given.get(mean + 1, given.get("running_var"))])


def with_written(result: Any, writes: Sequence[Write]) -> list[Any]:
    """Return a call's results, followed by the arguments that it wrote and did not return."""
    results = [] if result is None else listed_results(result)
    returned = set(map(id, tensors_in(results)))
    return results + [write.tensor for write in writes if id(write.tensor) not in returned]


@cache
def _is_in_place(name: str) -> bool:
    """Say whether a function of this name writes into its first argument."""
    if name.endswith("__"):
        return _AUGMENTED.fullmatch(name) is not None
    return name.endswith("_") and name[:-1] not in VIEWS


def _writes(value: Any, is_scattered: bool = False) -> list[Write]:
    return [Write(tensor, is_scattered) for tensor in tensors_in(value)]


def _selects_all(index: Any) -> bool:
    parts = index if type(index) is tuple else (index,)
    return all(part is ... or (type(part) is slice and part.start is part.stop is part.step is None) for part in parts)


def _by_schema(api: Api, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Effects:
    schema = next((schema for schema in _schemas(function) if schema.takes(len(args), kwargs)), None)
    if schema is None:
        return _NO_EFFECTS
    given = dict(zip(schema.positional, args, strict=False)) | dict(kwargs)
    writes: list[Write] = []
    only_filled: list[int | str] = []
    for name in schema.written:
        writes += _writes(given.get(name), is_scattered="cache" in name or api.name in _SCATTERING)
        if name in given and name in _ONLY_FILLED and api.name not in _READS_ITS_OUT:
            only_filled.append(name if name in kwargs else schema.positional.index(name))
    return Effects(writes, only_filled, schema.positional[: len(args)])


class _Schema(NamedTuple):
    positional: list[str]
    names: frozenset[str]
    required: frozenset[str]
    written: list[str]

    def takes(self, count: int, kwargs: Mapping[str, Any]) -> bool:
        given = {*self.positional[:count], *kwargs}
        return count <= len(self.positional) and self.required <= given <= self.names


@cache
def _schemas(function: Any) -> list[_Schema]:
    """Return the schema of each overload of a `torch.ops` function, and none for any other function."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return [schema for name in function.overloads() for schema in _schemas(getattr(function, name))]  # type: ignore[no-untyped-call]
    if not isinstance(function, torch._ops.OpOverload):
        return []
    arguments = function._schema.arguments
    return [
        _Schema(
            [argument.name for argument in arguments if not argument.kwarg_only],
            frozenset(argument.name for argument in arguments),
            frozenset(argument.name for argument in arguments if not argument.has_default_value()),
            [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write],
        )
    ]

"""Finding an operator's entry from the name that a dump gives it."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from msprobe.operators.entries import mindspore_kernels, npu_fused, pytorch_elementwise, pytorch_layers, pytorch_memory
from msprobe.operators.entries.definition import Definition
from msprobe.operators.entry import Family, Operator

UNKNOWN = Operator("", Family.OPAQUE)
DEFINITIONS = (
    *pytorch_elementwise.ENTRIES,
    *pytorch_layers.ENTRIES,
    *pytorch_memory.ENTRIES,
    *npu_fused.ENTRIES,
    *mindspore_kernels.ENTRIES,
)

# In any other namespace a user or a library chose the name, and `add` may do anything.
_NAMESPACES = frozenset(
    {"Tensor", "Torch", "Functional", "VF", "Aten", "NPU", "atb", "MindSpeed"}
    | {"Mint", "MintFunctional", "Primitive", "Ascend"}
)
_COLLECTIVE_NAMESPACES = ("Distributed", "MintDistributed")
_OVERLOADING_NAMESPACES = ("Aten", "NPU", "atb")  # `Aten.add.Tensor`
# MindSpore has several kernels for one operator: `ReduceMean` and `MeanExt`, `InplaceAddExt`, `TransposeExtView`.
_PRIMITIVE_AFFIXES = re.compile(r"^(Inplace|Reduce(?!Scatter))(?=[A-Z])|(?<=.)(Ext|V\d|View|Scalar|Tensor){1,4}$")
_ASCEND_AFFIXES = re.compile(r"^Reduce(?!Scatter)(?=[A-Z])|(?<=[a-z])(V\dD?|D)$")  # `ReduceSumD`, `MatMulV2`


@cache
def find_operator(operator: str) -> Operator:
    """Return the entry for a recorded name such as `Tensor.__radd__`, with the arguments of that spelling."""
    namespace, name = operator.partition(".")[0], bare_name(operator)
    if namespace in _COLLECTIVE_NAMESPACES:
        return _collectives().get(name) or Operator("", Family.COLLECTIVE)
    if namespace not in _NAMESPACES:
        return UNKNOWN
    entry = _spellings().get(f"{namespace.lower()}.{name}") or _spellings().get(name, UNKNOWN)
    if namespace == "Ascend" or (namespace == "Primitive" and entry.name not in mindspore_kernels.WITHOUT_ATTRIBUTES):
        return _without_reference(entry)
    return entry


@cache
def bare_name(operator: str) -> str:
    """Normalise a name: `Tensor.__radd__` gives `radd`, and `Module.h.0.ln_1.LayerNorm` gives `layernorm`."""
    fields = operator.split(".")
    name = fields[1] if fields[0] in _OVERLOADING_NAMESPACES and len(fields) > 1 else fields[-1]
    if fields[0] == "Primitive":
        name = _PRIMITIVE_AFFIXES.sub("", name)
    elif fields[0] == "Ascend":
        name = _ASCEND_AFFIXES.sub("", name)
    return _normalized(name)


@cache
def common_name(operator: str) -> str:
    """Return one bare name for an operator, whichever namespace, framework or device spells it.

    It serves pairing only, so a class name counts too: MindSpore's `Dense` cell pairs with a `Linear` module.
    """
    entry = find_operator(operator)
    if entry is UNKNOWN:
        entry = _spellings().get(bare_name(operator), UNKNOWN)
    return _normalized(entry.equals or entry.name) or bare_name(operator)


@cache
def family_of(operator: str) -> Family:
    return find_operator(operator).family


def family_of_class(operator: str) -> Family:
    """Return the family that a module's class name suggests. Its code may do anything."""
    return _spellings().get(bare_name(operator), UNKNOWN).family


def family_of_node(name: str) -> Family:
    """Return the family of the operator that made an autograd node such as `ReluBackward`."""
    return family_of(f"Torch.{name.removesuffix('Backward')}")


def is_view(operator: str) -> bool:
    """Say whether the operator only shows its input in another shape. Indexing may copy, and is no view."""
    return find_operator(operator).is_view


@cache
def mixes_ranks(operator: str) -> bool:
    """Say whether all ranks of a group call this together, unlike a send and its receive."""
    entry = find_operator(operator)
    return entry.family is Family.COLLECTIVE and entry.name not in pytorch_memory.POINT_TO_POINT


@cache
def _spellings() -> dict[str, Operator]:
    entries = _by_spelling(DEFINITIONS)
    for name, synonyms in mindspore_kernels.SYNONYMS.items():
        for synonym in synonyms.split():
            _add(entries, synonym, _without_reference(entries[_normalized(name)]))
    return entries


@cache
def _collectives() -> dict[str, Operator]:
    return _by_spelling(pytorch_memory.COLLECTIVES)


def _by_spelling(definitions: Iterable[Definition]) -> dict[str, Operator]:
    entries: dict[str, Operator] = {}
    for operator, spellings, orders in definitions:
        for spelling in spellings:
            _add(entries, spelling, operator)
        for reordered, order in orders.items():
            for spelling in reordered.split():
                _add(entries, spelling, replace(operator, arguments=tuple(order.split())))
    return entries


def _add(entries: dict[str, Operator], spelling: str, operator: Operator) -> None:
    if entries.setdefault(_normalized(spelling), operator) is not operator:
        raise ValueError(f"the operator table has two entries for {spelling}")


def _without_reference(entry: Operator) -> Operator:
    return replace(entry, reference=None, is_elementwise=False) if entry.reference else entry


def _normalized(name: str) -> str:
    return name.replace("_", "").lower()

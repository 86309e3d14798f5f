"""The short forms in which entries are written. Lists of names are strings of words."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msprobe.operators.entry import Family, Operator


class Definition(NamedTuple):
    """An entry with its spellings. `Tensor.norm` holds in that namespace only, and a plain `norm` in all the others."""

    operator: Operator
    spellings: tuple[str, ...]
    orders: Mapping[str, str]  # lists of spellings that take the same arguments in another order, with that order


def define(
    name: str,
    family: Family,
    arguments: str = "input",
    reference: str | None = None,
    *,
    also: str = "",
    orders: Mapping[str, str] | None = None,
    writes: str = "",
    ignores: str = "",
    weights: str = "",
    masks: str = "",
    **fields: Any,
) -> Definition:
    """Describe one operator. `also` lists its other names, leaving out those that differ in case or underscores.

    `reference` is the module that has it under the operator's own name, or else `module:name`.
    """
    operator = Operator(
        name,
        family,
        tuple(arguments.split()),
        f"{reference}:{name}" if reference and ":" not in reference else reference,
        writes=tuple(writes.split()),
        ignores=tuple(ignores.split()),
        weights=tuple(weights.split()),
        masks=tuple(masks.split()),
        **fields,
    )
    return Definition(operator, (name, *also.split()), orders or {})


def define_each(
    names: str, family: Family, arguments: str = "input", reference: str | None = None, **fields: Any
) -> list[Definition]:
    """Describe several operators that differ in nothing that an entry says."""
    return [define(name, family, arguments, reference, **fields) for name in names.split()]

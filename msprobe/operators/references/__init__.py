"""What operators compute, in NumPy. Only worker processes and checks of samples import this.

Each module lists its references in `REFERENCES`. There, only `forward` states the defaults, and the other functions
name just the arguments that they use. `load` gives them the form that `Reference` describes.
"""

import importlib
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from msprobe.operators.entry import Operator
from msprobe.operators.references.reference import NotComputable, Reference, call_with

# They say where or how a result is made, and not what it is. Any other unknown argument may change the result.
_IGNORED_ARGUMENTS = frozenset(
    {"dtype", "out_dtype", "device", "layout", "memory_format", "pin_memory", "requires_grad", "non_blocking", "copy"}
    | {"out", "inplace", "workspace", "_stacklevel", "cudnn_enable", "cudnn_enabled", "sparse", "sparse_grad"}
)


def load(entry: Operator) -> Reference:
    """Return an entry's reference. Its functions raise `NotComputable` for arguments that they do not cover."""
    if entry.reference is None:
        raise NotComputable(f"{entry.name or 'this operator'} has no reference")
    return _load(entry.reference)


@cache
def _load(path: str) -> Reference:
    module, _, name = path.partition(":")
    plain: Reference = importlib.import_module(f"{__name__}.{module}").REFERENCES[name]
    parameters = inspect.signature(plain.forward).parameters
    defaults = {key: each.default for key, each in parameters.items() if each.default is not each.empty}

    def with_defaults(function: Callable[..., Any], *leading_names: str) -> Callable[..., Any]:
        known = {*parameters, *leading_names}

        def run(*leading: Any, **given: Any) -> Any:
            if unknown := [key for key in given.keys() - known - _IGNORED_ARGUMENTS if given[key] is not None]:
                raise NotComputable(f"the reference of {name} does not cover `{min(unknown)}`")
            arguments = defaults | {key: given[key] for key in given.keys() & known}
            try:
                with np.errstate(all="ignore"):
                    return call_with(function, arguments | dict(zip(leading_names, leading, strict=False)))
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                # A dump may hold any arguments: those of another overload, or of another framework's version.
                raise NotComputable(f"the arguments do not fit the reference of {name}: {error}") from error

        return run

    return plain._replace(
        forward=with_defaults(plain.forward),
        backward=plain.backward and with_defaults(plain.backward, "gradient", "result"),
        axes=plain.axes and with_defaults(plain.axes),
        ranking=plain.ranking and (plain.ranking[0], with_defaults(plain.ranking[1])),
    )

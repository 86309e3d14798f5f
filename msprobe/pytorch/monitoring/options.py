"""What a monitor is asked to watch, checked before the training begins."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, NamedTuple

from torch import nn

from msprobe.core.errors import UserError
from msprobe.dump.curves.model import Quantity
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.bare_names import BareModule

WATCHABLE = {
    "batch": Quantity.BATCH,
    "outputs": Quantity.OUTPUT,
    "gradients": Quantity.GRADIENT,
    "updates": Quantity.UPDATE,
    "state": Quantity.STATE,
}
_FSDP_PARAMETER = "_flat_param"  # it holds those of the modules inside


class Options(NamedTuple):
    watched: frozenset[Quantity] = frozenset(WATCHABLE.values())
    patterns: tuple[str, ...] | None = None  # for the paths of the modules whose outputs are watched
    first_step: int | None = None

    @classmethod
    def checked(cls, watch: Any, modules: Any, first_step: Any) -> "Options":
        if not (_is_list_of_names(watch) and watch and set(watch) <= set(WATCHABLE)):
            raise UserError(f"watch is {watch!r}", f"make it a list with some of {', '.join(WATCHABLE)}")
        modules = [modules] if isinstance(modules, str) else modules
        if not (modules is None or _is_list_of_names(modules)):
            raise UserError(
                f"modules is a {type(modules).__name__} of no paths", 'give patterns, as in ["layers.*.mlp"]'
            )
        if not (first_step is None or (isinstance(first_step, Integral) and int(first_step) >= 0)):
            raise UserError(f"first_step is {first_step!r}", "make it a whole number from 0 up, or leave it out")
        return cls(
            frozenset(WATCHABLE[name] for name in watch),
            None if modules is None else tuple(modules),
            None if first_step is None else int(first_step),
        )

    def require_matches_among(self, modules: Collection[BareModule]) -> None:
        for pattern in self.patterns or ():
            if not any(fnmatchcase(each.path, pattern) for each in modules):
                raise UserError(f"no module's path matches {pattern!r}", "use paths from model.named_modules(), or *")

    def wants_output(self, module: BareModule, called: nn.Module) -> bool:
        """By default, those of the modules without others inside, with parameters of their own, or compiled.

        `called` may be one of the module's wrappers. Those count only if they are compiled, and so hide the module.
        """
        is_compiled = compiled.is_compiled(called)
        if Quantity.OUTPUT not in self.watched or not (is_compiled or called is module.module):
            return False
        if self.patterns is None:
            return is_compiled or not called._modules or bool(called._parameters.keys() - {_FSDP_PARAMETER})
        return any(fnmatchcase(module.path, pattern) for pattern in self.patterns)


def find_models(given: object) -> list[nn.Module]:
    models: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not models or not all(isinstance(each, nn.Module) for each in models):
        raise UserError(f"the model is a {type(given).__name__}", "give a torch.nn.Module, or a list of them")
    return models


def _is_list_of_names(value: object) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str) and all(isinstance(each, str) for each in value)

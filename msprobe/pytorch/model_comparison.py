"""`compare_models`, which imports PyTorch only when it is called."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from msprobe.api import Comparison


def compare_models(
    target: "nn.Module",
    bench: "nn.Module",
    /,
    *args: Any,
    msprobe_backward: bool = False,
    msprobe_names: Mapping[str, str] | None = None,
    msprobe_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> "Comparison":
    """Call both models with `*args` and `**kwargs`, and name each module of the target that is at fault.

    Each model gets its own copy of the arguments, on its device and with floats in its dtype. The models, the
    arguments and the random state are left as they were, and no file is written.
    `msprobe_backward` compares the gradients too. `msprobe_names` maps names of the target's modules to the bench's,
    where they differ. `msprobe_kwargs` holds further keywords for the models, such as one that is named like an option.
    """
    from msprobe.core.errors import UserError
    from msprobe.pytorch.two_models.experiment import run_experiment

    if unknown := [name for name in kwargs if name.startswith("msprobe_")]:
        raise UserError(
            f"there is no option {unknown[0]}",
            remedy="use msprobe_backward or msprobe_names, or pass a keyword of the models in msprobe_kwargs",
        )
    return run_experiment(
        target, bench, (args, {**kwargs, **(msprobe_kwargs or {})}), msprobe_backward, msprobe_names or {}
    )

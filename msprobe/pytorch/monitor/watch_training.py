"""`monitor`, which imports PyTorch only when it is called."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from msprobe.core.files.reading import PathLike, user_path

if TYPE_CHECKING:
    from torch import nn

    from msprobe.pytorch.monitoring.monitor import Monitor


def monitor(
    model: "nn.Module | Sequence[nn.Module]",
    optimizer: object,
    folder: PathLike,
    *,
    watch: Collection[str] = ("batch", "outputs", "gradients", "updates", "state"),
    modules: Collection[str] | None = None,
    first_step: int | None = None,
) -> "Monitor":
    """Return a context manager that writes a summary of each training step into `folder`, for `msprobe compare`.

    `model` may be a list of pipeline chunks, and `optimizer` a list of optimizers. `modules` has patterns such as
    `layers.*.mlp` for the modules whose outputs are watched; by default these are the innermost ones.
    `first_step` numbers the first step. By default, a run that resumes from a checkpoint finds its step by itself.
    """
    from msprobe.pytorch.monitoring.monitor import Monitor
    from msprobe.pytorch.monitoring.options import Options, find_models
    from msprobe.pytorch.monitoring.step_hooks import find_optimizers

    options = Options.checked(watch, modules, first_step)
    return Monitor(find_models(model), find_optimizers(optimizer), user_path(folder).absolute(), options)

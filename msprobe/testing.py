"""Assertions for a test suite. PyTorch is imported only when one is called."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

__all__ = ["assert_models_close"]


def assert_models_close(
    target: "nn.Module", bench: "nn.Module", /, *args: Any, msprobe_allow_warnings: bool = False, **kwargs: Any
) -> None:
    """Raise `AssertionError` with the findings unless the verdict of `compare_models` on these arguments is `pass`.

    A `warning` means that something could not be checked. With `msprobe_allow_warnings`, only an `error` fails.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    from msprobe.comparison.results import Verdict
    from msprobe.pytorch import compare_models

    comparison = compare_models(target, bench, *args, **kwargs)
    if comparison.verdict is Verdict.ERROR:
        raise AssertionError(f"the models differ\n{comparison}")
    if comparison.verdict is Verdict.WARNING and not msprobe_allow_warnings:
        raise AssertionError(
            f"the models were not fully checked (msprobe_allow_warnings=True accepts that)\n{comparison}"
        )

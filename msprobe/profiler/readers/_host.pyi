from collections.abc import Callable

from msprobe.core.statistics.numpy_kernel import Array

def nest_in_c(
    starts: Array, lengths: Array, names: Array, parents: Array, number_of: Callable[[int, int], int], /
) -> None: ...

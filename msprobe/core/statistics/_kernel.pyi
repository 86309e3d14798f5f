from typing import Any

from numpy.typing import NDArray

def block_sums(
    target: NDArray[Any],
    target_code: str,
    bench: NDArray[Any],
    bench_code: str,
    zero_guard: float,
    mask_tolerance: float,
    infinity_is_mask: bool,
    drop_masks: bool,
    /,
) -> tuple[Any, ...] | None: ...

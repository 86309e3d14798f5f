from array import array
from typing import Any

def profile(address: int, code: str, count: int, signs: array[float], /) -> tuple[Any, ...]: ...

from array import array

def profile(
    address: int, code: str, count: int, signs: array[float], weights: array[float], places: array[int], /
) -> bytes: ...

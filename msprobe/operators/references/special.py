"""Functions that NumPy lacks, to a relative error of 1e-12."""

import math
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev

from msprobe.core.statistics.numpy_kernel import Array

_LARGEST = 26.0  # erfc is below 1e-295 from here on
_SMALL = 0.03  # below this, 1 - erfc(x) cancels, and four terms of the series are enough


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def erfc(x: Array) -> Array:
    tail = np.exp(-np.square(x)) * _scaled_erfc()(2 / (2 + np.minimum(np.abs(x), _LARGEST)))
    return np.asarray(np.where(x < 0, 2 - tail, tail))


def erf(x: Array) -> Array:
    square = np.square(x)
    series = 2 / math.sqrt(math.pi) * x * (1 - square * (1 / 3 - square * (1 / 10 - square / 42)))
    return np.where(np.abs(x) < _SMALL, series, 1 - erfc(x))


@cache
def _scaled_erfc() -> Chebyshev:
    """Fit exp(x^2) erfc(x), which is smooth as a function of t = 2 / (2 + x), to the standard library's values."""

    def exact(points: Array) -> Array:
        return np.array([math.exp(x * x) * math.erfc(x) for x in 2 / points - 2])

    return Chebyshev.interpolate(exact, 22, domain=[2 / (2 + _LARGEST), 1])

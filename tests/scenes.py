"""Short runs, recorded on both sides and compared by the public function."""

import numpy as np
from dump_builder import record_pair

import msprobe


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def rounded(array, is_target=True, seed=1):
    """As another device would give it: each element up to one unit in the last place away."""
    if not is_target:
        return array
    wobble = np.random.default_rng(seed).uniform(-1, 1, array.shape) * _epsilon(array.dtype)
    return (array.astype(np.float64) * (1 + wobble)).astype(array.dtype)


def compare(folder, record, mode="tensor", **options):
    return msprobe.compare(*record_pair(folder, record, mode), jobs=1, **options)


def compare_outputs(folder, target, bench, name="Torch.tanh.0.forward", mode="tensor"):
    """One call, which was given the same input on both sides."""
    given = normal(*bench.shape, seed=9)
    return compare(folder, lambda dump, is_target: dump.forward(name, [given], [target if is_target else bench]), mode)


def rows(comparison):
    return comparison.to_dataframe().set_index("NPU Name")


def blamed(comparison):
    return [(finding.call, finding.kind) for finding in comparison.findings]


def _epsilon(dtype):
    return 2.0**-7 if dtype.name == "bfloat16" else np.finfo(dtype).eps

"""Checks without msprobe that a pair is clean or faulty, from what its jobs computed unrecorded."""

from collections import defaultdict

import numpy as np

ROUNDING = {"float32": 1e-4, "bfloat16": 4e-2}  # the largest relative L2 error of a result in a clean pair
FAULT_MARGIN = 2  # in a faulty pair, some result is off by at least this many times as much


def save_results(results, folder, rank):
    """`results` are (name, places in the flattened whole of that name, values)."""
    folder.mkdir(exist_ok=True)
    pieces = {name: np.stack((places.numpy(), values.detach().double().numpy())) for name, places, values in results}
    np.savez(folder / f"{rank}.npz", **pieces)


def load_results(folder):
    """Return the places and values of each result. A place that several ranks have is there several times."""
    pieces = defaultdict(list)
    for file in folder.glob("*.npz"):
        with np.load(file) as saved:
            for name, piece in saved.items():
                pieces[name].append(piece)
    return {name: np.concatenate(parts, 1) for name, parts in pieces.items()}


def relative_error(target, bench):
    places, first = np.unique(bench[0], return_index=True)
    assert np.array_equal(np.unique(target[0]), places), "the two sides have different elements"
    expected = bench[1, first][np.searchsorted(places, target[0])]
    return float(np.linalg.norm(target[1] - expected) / np.linalg.norm(expected))


def check_truth(case, root):
    """Raise unless the case is what it claims to be. Returns the largest error, and the result that has it."""
    target, bench = (load_results(root / job.name / "results") for job in (case.target, case.bench))
    error, name = max((relative_error(target[name], bench[name]), name) for name in target.keys() & bench.keys())
    rounding = max(ROUNDING[job.dtype] for job in (case.target, case.bench))
    is_as_claimed = error >= FAULT_MARGIN * rounding if case.accept else error <= rounding
    assert is_as_claimed, f"the pair is not {'faulty' if case.accept else 'clean'}: {name} is off by {error:.1e}"
    is_contained = target.keys() <= bench.keys() or bench.keys() <= target.keys()
    assert is_contained != case.forks, "the sides do not fork" if case.forks else "the sides have different results"
    return error, name

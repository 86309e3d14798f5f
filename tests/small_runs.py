"""A model of three calls, recorded in any mode and layout."""

import numpy as np
from dump_builder import DumpBuilder

X = np.array([1.0, -2.0, 3.0, 4.0], np.float32)
CULPRIT = "Torch.mul.0.forward"


def record(folder, mode="statistics", factor=2.0, calls=3):
    """Any `factor` but 2 is a fault in `CULPRIT`. Returns the path of dump.json."""
    negated = -X
    scaled = negated * np.float32(factor)
    steps = [
        ("Torch.neg.0.forward", [X], negated, "y = -x"),
        (CULPRIT, [negated, 2.0], scaled, "z = y * 2.0"),
        ("Torch.abs.0.forward", [scaled], abs(scaled), "return z.abs()"),
    ]
    builder = DumpBuilder(folder, mode)
    for name, inputs, output, line in steps[:calls]:
        builder.forward(name, inputs, [output], line=line)
    return builder.save()


def two_sides(folder, mode="statistics", factor=2.0):
    """Two rank folders."""
    return record(folder / "target", mode, factor).parent, record(folder / "bench", mode).parent


def record_root(root, places, mode="statistics", faulty=()):
    """`places` is a string such as `step0/rank0 step0/rank1`."""
    for place in places.split():
        record(root / place, mode, 20.0 if place in faulty else 2.0)
    return root

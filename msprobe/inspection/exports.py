"""A tensor as a text file, and as a picture."""

import math
from pathlib import Path

import numpy as np

from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing
from msprobe.core.text import printable
from msprobe.formats.lazy import Readable, sliced
from msprobe.formats.stored import widened
from msprobe.inspection.distribution import Distribution, histogram

_PIXELS = 512  # of the map, at most, along each axis


def write_text(path: Path, tensor: Readable) -> None:
    """Write the elements as text, with one line for each run of the last axis."""
    width, done = tensor.shape[-1] if tensor.shape else 1, 0
    spell = "{:d}".format if tensor.dtype.is_exact else "{:g}".format
    with replacing(path) as file:
        for block in tensor.blocks():
            ends = np.where(np.arange(done + 1, done + 1 + block.size) % width, " ", "\n").tolist()
            file.write("".join(map(str.__add__, map(spell, widened(block).tolist()), ends)).encode())
            done += block.size


def write_plot(path: Path, title: str, tensor: Readable, found: Distribution) -> None:
    """Draw a histogram, and beside it a map of the last two axes that are longer than 1."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UserError("--plot needs matplotlib", remedy="pip install matplotlib") from None

    long_axes = [axis for axis, size in enumerate(tensor.shape) if size > 1][-2:]
    has_map = len(long_axes) == 2 and found.finite > 0
    figure = Figure(figsize=(12 if has_map else 6, 4.5), layout="constrained")
    file_type = path.suffix[1:].lower() or "png"
    if file_type not in ("png", "svg", "pdf", "jpg", "jpeg"):
        raise UserError(f"cannot draw a {path.suffix} file", remedy="name a .png, .svg, .pdf or .jpg file")
    figure.suptitle(printable(title[-100:]).encode("ascii", "backslashreplace").decode(), parse_math=False)
    bars = figure.add_subplot(1, 2 if has_map else 1, 1, xlabel="value", ylabel="finite elements")
    counts, edges = histogram(tensor, found, 100)
    if counts.size:
        bars.stairs(counts, np.clip(edges, -1e300, 1e300), fill=True, edgecolor="C0", linewidth=1)
        bars.set_yscale("symlog" if counts.max() > 100 else "linear")
    if has_map:
        steps = [math.ceil(size / _PIXELS) if axis in long_axes else size for axis, size in enumerate(tensor.shape)]
        box = tuple(range(0, size, step) for size, step in zip(tensor.shape, steps, strict=True))
        values = widened(sliced(tensor, box).read()).reshape([len(box[axis]) for axis in long_axes])
        values = (np.abs(values) if tensor.dtype.kind == "complex" else values).astype(np.float64)
        rows, columns = long_axes
        index = ", ".join(":" if axis in long_axes else "0" for axis in range(len(box)))
        axes = figure.add_subplot(1, 2, 2, title=f"[{index}]", ylabel=f"axis {rows}", xlabel=f"axis {columns}")
        extent = (-0.5, tensor.shape[columns] - 0.5, tensor.shape[rows] - 0.5, -0.5)
        figure.colorbar(axes.imshow(np.clip(values, -1e300, 1e300), aspect="auto", interpolation="none", extent=extent))
    with replacing(path) as file:
        figure.savefig(file, format=file_type)

import numpy as np
from dump_builder import DumpBuilder


def write_ranks(folder, ranks=1, steps=1, calls=6, faults=(), mode="tensor"):
    """`faults` maps a rank to the calls that go wrong on it. Returns the two sides' folders."""
    for side in ("target", "bench"):
        for step, rank in np.ndindex(steps, ranks):
            builder = DumpBuilder(folder / side / f"step{step}/rank{rank}", mode)
            values = np.linspace(0, 1 + rank, 500, dtype="f4")
            for number in range(calls):
                is_wrong = side == "target" and number in dict(faults).get(rank, ())
                result = np.cos(values) * np.float32(1 + is_wrong)
                builder.forward(f"Torch.cos.{number}.forward", [values], [result])
                values = result
            builder.save()
    return folder / "target", folder / "bench"


def table_bytes(folder):
    return {path.name.rpartition("_")[0]: path.read_bytes() for path in folder.glob("compare_result_*")}

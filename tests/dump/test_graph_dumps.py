"""MindSpore's graph mode."""

import numpy as np
import pytest
from command import compare, read_table, run
from small_runs import X

from msprobe.mindspore.compare.distributed_compare import ms_graph_compare

HEADER = "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape"
HEADER += ",Max Value,Min Value,Avg Value,L2Norm Value"


def record(root, kind, factor=2, start=1000):
    folder = root / "rank_0" / "Net" / "0" / "0"
    folder.mkdir(parents=True)
    y = X * np.float32(factor)
    values = [("Mul", "input", X), ("Mul", "output", y), ("Neg", "input", y), ("Neg", "output", -y)]
    lines = [HEADER]
    for time, (op, role, x) in enumerate(values, start):
        if kind == "npy":
            np.save(folder / f"{op}.Default_{op}-op0.7.0.{time}.{role}.0.DefaultFormat.npy", x)
        statistics = f"{x.max()},{x.min()},{x.mean()},{np.linalg.norm(x)}"
        lines.append(f'{op},Default_{op}-op0,7,0,{time},{role},0,16,float32,"(4)",{statistics}')
    (folder / "statistic.csv").write_text("\n".join(lines) + "\n")
    return root


@pytest.mark.parametrize("kind", ["npy", "csv"])
@pytest.mark.parametrize("factor", [2, 3])
def test_kernels_pair_whatever_their_time_stamps(tmp_path, kind, factor):
    ran = compare(tmp_path, record(tmp_path / "t", kind, factor, 5000), record(tmp_path / "b", kind))
    summary = ran.summary

    assert run("gate", ran.folder).status == (factor != 2)
    assert ("NPU CSV File" in read_table(ran.tables[0])[0]) == (kind == "csv")
    assert summary["coverage"]["compared"] == 4
    assert ["Mul" in finding["call"] for finding in summary["findings"]] == ([] if factor == 2 else [True])


def test_the_originals_function_writes_a_table_for_each_rank_and_step(tmp_path):
    paths = {"npu_path": str(record(tmp_path / "t", "npy", 3)), "bench_path": str(record(tmp_path / "b", "npy"))}

    ms_graph_compare(paths, tmp_path / "out")

    (table,) = tmp_path.glob("out/compare_result_0_0_*.xlsx")
    assert [row["Accuracy Reached or Not"] for row in read_table(table)] == ["Yes", "No", "No", "No"]

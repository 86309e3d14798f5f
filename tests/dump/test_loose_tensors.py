"""`compare A B` on tensor files, and on folders of them."""

import numpy as np
import pytest
from command import compare
from small_runs import X


def save(path, tensors):
    if path.suffix == ".npz":
        np.savez_compressed(path, **tensors)
    elif path.suffix == ".safetensors":
        pytest.importorskip("safetensors.numpy").save_file(tensors, path)
    elif path.suffix == ".pt":
        torch = pytest.importorskip("torch")
        torch.save({name: torch.from_numpy(array) for name, array in tensors.items()}, path)
    else:
        path.mkdir()
        for name, array in tensors.items():
            np.save(path / f"{name}.npy", array)
    return path


def verdicts(ran):
    return {name.removesuffix(".npy"): row["Verdict"] for name, row in ran.rows.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"), [(".npz", ".npz"), (".pt", ".pt"), (".safetensors", ".pt"), (".npz", ".safetensors"), ("", "")]
)
def test_tensors_pair_by_name_and_each_is_judged_on_its_own(tmp_path, ours, theirs):
    target = save(tmp_path / f"target{ours}", {"a": X * 2, "b": X, "c": X * np.float32(1.01), "extra": X})
    bench = save(tmp_path / f"bench{theirs}", {"c": X, "b": X, "a": X})

    ran = compare(tmp_path, target, bench)

    assert verdicts(ran) == {"a": "error", "b": "pass", "c": "error", "extra": "warning"}
    assert len(ran.summary["findings"]) == 2


def test_two_single_files_pair_whatever_their_names(tmp_path):
    np.save(tmp_path / "npu.npy", X)
    np.save(tmp_path / "gpu.npy", X.astype(np.float16))

    summary = compare(tmp_path, tmp_path / "npu.npy", tmp_path / "gpu.npy").summary

    assert (summary["coverage"]["compared"], summary["findings"]) == (1, [])


@pytest.mark.slow
def test_a_checkpoint_is_compared_to_its_depth(tmp_path):
    torch = pytest.importorskip("torch")
    for name, bias in (("target", 1.0), ("bench", 2.0)):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4).bfloat16()
        torch.nn.init.constant_(model.bias, bias)
        torch.save({"epoch": 3, "model": model.state_dict()}, tmp_path / f"{name}.pt")

    ran = compare(tmp_path, tmp_path / "target.pt", tmp_path / "bench.pt")

    assert verdicts(ran) == {"epoch": "pass", "model.weight": "pass", "model.bias": "error"}


def test_a_damaged_file_makes_the_run_incomplete(tmp_path):
    sides = [save(tmp_path / side, {"a": X, "b": X}) for side in ("target", "bench")]
    (sides[0] / "b.npy").write_bytes(b"\x93NUMPY")

    ran = compare(tmp_path, *sides)

    assert (ran.status, ran.summary["verdict"], verdicts(ran)["a"]) == (1, "error", "pass")


def test_empty_tensors_alone_are_no_comparison(tmp_path):
    ran = compare(tmp_path, *(save(tmp_path / side, {"a": X[:0]}) for side in ("target", "bench")))

    assert (ran.status, "nothing was compared" in ran.stdout) == (1, True)

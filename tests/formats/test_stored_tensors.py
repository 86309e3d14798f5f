import os
import subprocess
import sys

import numpy as np
import pytest

from msprobe.core.errors import TensorFileError
from msprobe.core.statistics.sums import BLOCK
from msprobe.formats.tensor_files.registry import locate_tensor

# VmHWM, because `ru_maxrss` starts from the parent's peak.
MEASURE_AND_PRINT_PEAK = """
import re, sys
from msprobe.core.statistics.kernel import measure_blocks
from msprobe.formats.tensor_files.registry import locate_tensor
stored = locate_tensor(sys.argv[1])
measure_blocks(stored.blocks(), stored.blocks(), stored.dtype, stored.dtype)
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("transposed", [False, True])
def test_memory_does_not_grow_with_the_tensor(tmp_path, transposed):
    path = tmp_path / "500_megabytes.npy"
    np.lib.format.open_memmap(path, "w+", np.float64, (16_004, 4099), transposed)  # a sparse file of zeros

    peak_megabytes = int(subprocess.check_output([sys.executable, "-c", MEASURE_AND_PRINT_PEAK, path]))

    assert peak_megabytes < (250 if transposed else 80)


def test_a_transposed_tensor_too_large_to_gather_at_once_comes_in_order_and_in_full_blocks(tmp_path):
    array = np.arange(3 * 1201 * 1301, dtype=np.int64).reshape(3, 1201, 1301)
    np.save(tmp_path / "x.npy", np.asfortranarray(array))
    stored = locate_tensor(str(tmp_path / "x.npy"))

    for start, block in zip(range(0, array.size, BLOCK), stored.blocks(), strict=True):
        assert np.array_equal(block, array.ravel()[start : start + BLOCK])
    assert np.array_equal(stored.read(), array)


@pytest.mark.parametrize("order", "CF")
def test_a_file_that_shrinks_after_its_header_was_read_is_refused(tmp_path, order):
    np.save(tmp_path / "x.npy", np.ones((30, 40), order=order))
    stored = locate_tensor(str(tmp_path / "x.npy"))
    os.truncate(stored.path, 1000)

    with pytest.raises(TensorFileError, match="cut short"):
        stored.read()


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_only_regular_files_are_opened(tmp_path, make):
    make(tmp_path / "x.pt")

    with pytest.raises(OSError, match="Not a regular file"):
        locate_tensor(str(tmp_path / "x.pt"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.pt", b"", "it is empty"),
        ("x.pt", b"version https://git-lfs", r"not a \.pt file"),
        ("x.npy", bytes(200), r"not a \.npy file"),
        ("x.dat", b"1234", "neither"),
    ],
)
def test_a_file_of_another_kind_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)

    with pytest.raises(TensorFileError, match=message):
        locate_tensor(str(tmp_path / name))

import contextlib
import os

import numpy as np
import pytest
from numpy.lib import format as npy_format

from msprobe.core.dtypes import DTYPES
from msprobe.core.errors import TensorFileError
from msprobe.formats.stored import numpy_dtype
from msprobe.formats.tensor_files.registry import locate_tensor

NAMES = [name for name in DTYPES if not name.endswith("complex32")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.npy"


def read(path, declared=None):
    return locate_tensor(str(path), DTYPES.get(declared)).read()


@pytest.mark.parametrize("name", NAMES)
def test_every_dtype_is_read_back_in_either_order_and_any_shape(path, name):
    values = np.arange(1, 25).reshape(2, 3, 4).astype(np.float32).astype(numpy_dtype(name))
    for array in (values, np.asfortranarray(values), values[:1, :1, 0].reshape(()), values[:, :0]):
        np.save(path, array)

        found = read(path, name)

        assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("code", [">i2", ">u8", ">f2", ">f4", ">f8", ">c8", ">c16"])
def test_big_endian_elements_are_read(path, code):
    array = (np.arange(6).reshape(2, 3) * (1 + 2j if "c" in code else 1)).astype(code).T
    np.save(path, array)

    assert read(path).tolist() == array.tolist()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_the_format_is_read(path, version):
    with path.open("wb") as file:
        npy_format.write_array(file, np.arange(3), version)

    assert read(path).tolist() == [0, 1, 2]


def test_the_header_wins_over_the_declared_dtype(path):
    np.save(path, np.array([1.5], np.float16))

    assert read(path, "bfloat16").tolist() == [1.5]


@pytest.mark.parametrize("declared", [None, "float32"])
def test_raw_bytes_need_a_declared_dtype_of_their_size(path, declared):
    np.save(path, np.ones(4, numpy_dtype("bfloat16")))

    with pytest.raises(TensorFileError, match="elements of type"):
        read(path, declared)


class MakesFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize("declared", [None, "float64"])
def test_python_objects_are_refused_and_never_unpickled(path, tmp_path, declared):
    np.save(path, np.array([MakesFolder(str(tmp_path / "proof"))]))

    with pytest.raises(TensorFileError, match="Python objects"):
        read(path, declared)
    assert not (tmp_path / "proof").exists()


@pytest.mark.parametrize("dtype", ["U2", "datetime64[s]", "f4,f4"])
def test_elements_that_are_not_numbers_are_refused(path, dtype):
    np.save(path, np.zeros(2, dtype))

    with pytest.raises(TensorFileError, match="elements of type"):
        read(path, "float64")


@pytest.mark.parametrize(
    ("descr", "shape"),
    [
        ("<f4", "(2**40,)"),
        ("<f4", f"({2**40},)"),
        ("<f4", "(-1,)"),
        ("<f4", f"(0, {2**70})"),
        ("<f4", f"(0x{'f' * 5000},)"),
        ("<f4", str((1,) * 100)),
        ("<f4", "(" * 1000),
        ("<f4", "(1,)" + " " * 20_000),
        ("2<f2", "(1,)"),
    ],
    ids=lambda text: text[:20],
)
def test_an_absurd_header_is_refused_in_a_few_words(path, descr, shape):
    header = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    path.write_bytes(npy_format.magic(2, 0) + len(header).to_bytes(4, "little") + header + bytes(64))

    with pytest.raises(TensorFileError) as refusal:
        read(path, "float32")
    assert len(refusal.value.cause) < 400


def test_a_file_cut_at_any_byte_is_refused(path):
    np.save(path, np.arange(6.0))
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(TensorFileError):
            read(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
def test_damage_to_any_byte_raises_nothing_but_a_tensor_file_error(path):
    np.save(path, np.arange(6.0))
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        for bit in range(8):
            path.write_bytes(whole[:index] + bytes([byte ^ 1 << bit]) + whole[index + 1 :])
            with contextlib.suppress(TensorFileError):
                read(path)

"""Hand-written `.pt` files: forms that this PyTorch does not write, and files that are meant to do harm."""

import pickle
import struct
import sys
import zipfile

import pytest

from msprobe.core.errors import TensorFileError
from msprobe.formats.pickles.torch_pickle import MAX_PICKLE_BYTES
from msprobe.formats.tensor_files.registry import locate_tensor

STORAGE = b"(Vstorage\nctorch\nFloatStorage\nV0\nVnpu:0\nI4\ntQ"


def literal(value):
    return pickle.dumps(value, 0)[:-1]


def tensor(offset=0, shape=(4,), strides=(1,), rebuild=b"torch._utils\n_rebuild_tensor_v2", rest=b"I00\n}"):
    return b"c" + rebuild + b"\n(" + STORAGE + literal(offset) + literal(shape) + literal(strides) + rest + b"tR"


@pytest.fixture
def locate(tmp_path):
    def write_and_locate(opcodes):
        with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
            archive.writestr("x/data.pkl", opcodes + b".")
            archive.writestr("x/data/0", struct.pack("<4f", 1, 2, 3, 4))
            archive.writestr("x/version", b"3\n" * 50)
        return locate_tensor(str(tmp_path / "x.pt"))

    return write_and_locate


@pytest.mark.parametrize(
    ("rebuild", "rest"),
    [
        (b"torch._utils\n_rebuild_tensor", b""),
        (b"torch._utils\n_rebuild_tensor_v2", b"I00\n}"),
        (b"torch_npu.utils.storage\n_rebuild_npu_tensor", b"I00\n}I01\n"),
    ],
)
def test_old_and_npu_rebuild_functions_are_understood(locate, rebuild, rest):
    assert locate(tensor(1, (2,), (2,), rebuild, rest)).read().tolist() == [2, 4]


@pytest.mark.parametrize(
    "call",
    [b"cos\nmkdir\n(%btR", b"Vos\nVmkdir\n\x93(%btR", b"(%bios\nmkdir\n", b"ctorch\nos.mkdir\n(%btR"],
    ids=["global", "stack global", "instance", "dotted name"],
)
def test_a_function_that_a_pickle_names_is_not_called(locate, tmp_path, call):
    with pytest.raises(TensorFileError, match=r"names .*os\.mkdir"):
        locate(call % literal(str(tmp_path / "proof")))

    assert not (tmp_path / "proof").exists()


def test_a_module_that_a_pickle_names_is_not_imported(locate):
    with pytest.raises(TensorFileError, match=r"names this\.s"):
        locate(b"cthis\ns\n")

    assert "this" not in sys.modules


def test_a_pickle_cannot_change_how_the_next_file_is_read(locate):
    set_defaults = b"N}V__defaults__\n(I7\nts\x86b"
    locate(b"ctorch._utils\n_rebuild_tensor_v2\n" + set_defaults + b"0" + tensor())

    assert locate(tensor()).read().tolist() == [1, 2, 3, 4]


HARMFUL = {
    "shape past the storage": tensor(shape=(5,)),
    "offset past the storage": tensor(offset=1),
    "stride past the storage": tensor(strides=(2,)),
    "negative offset": tensor(offset=-1),
    "negative stride": tensor(offset=3, strides=(-1,)),
    "negative size": tensor(shape=(-1,)),
    "fractional size": tensor(shape=(2.5,)),
    "strides missing": tensor(strides=()),
    "endless expansion": tensor(shape=(2**50,), strides=(0,)),
    "endless but empty": tensor(shape=(0, 2**62, 2**62), strides=(1, 1, 1)),
    "a thousand dimensions": tensor(shape=(1,) * 1000, strides=(1,) * 1000),
    "absurd zero point": tensor(rebuild=b"torch._utils\n_rebuild_qtensor", rest=literal((0, 1.0, 10**400))),
    "absurd string length": b"\x8d" + struct.pack("<Q", 2**40),
    "absurd bytes length": b"\x96" + struct.pack("<Q", 2**40),
    "absurd frame length": b"\x95" + struct.pack("<Q", 2**40) + b"N",
    "absurd memo index": b"Nr" + struct.pack("<I", 2**31 - 1),
    "too large": b"N0" * MAX_PICKLE_BYTES + b"N",
    "a name that fills the screen": b"cos\n" + b"x" * 100_000 + b"\n",
    "a key nested deeper than the C stack": b"})" + b"\x85" * 500_000 + b"Ns",
    "a key that doubles by copying": b"})" + b"2\x86" * 100 + b"Ns",
    "a key that doubles through the memo": b"})" + b"q\0h\0\x86" * 100 + b"Ns",
    "a key that doubles through calls": b"})q\0" + b"0(h\0h\0\x86itorch\nSize\nq\0" * 100 + b"Ns",
    "a long text unpacked again and again": (b"ctorch\nSize\nq\0V" + b"x" * 500_000 + b"\nq\1" + b"h\0h\1\x85R" * 4000),
}


@pytest.mark.parametrize("name", HARMFUL)
def test_a_harmful_pickle_is_refused_in_a_few_words(locate, name):
    with pytest.raises(TensorFileError) as refusal:
        locate(HARMFUL[name])

    assert len(refusal.value.cause) < 400

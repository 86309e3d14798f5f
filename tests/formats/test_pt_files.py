"""What the real `torch.save` wrote is read back without PyTorch."""

import contextlib
import io
import zipfile

import numpy as np
import pytest

from msprobe.core.dtypes import find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.formats.tensor_files.registry import locate_tensor

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch calls some of its dtypes experimental

EVERY_DTYPE = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
DENSE = [dtype for dtype in EVERY_DTYPE if not str(dtype).startswith("torch.q")]
VIEWS = {
    "offset": lambda x: x[1],
    "transposed": lambda x: x.permute(2, 0, 1),
    "stepped": lambda x: x[1:, ::2, 1::3],
    "column": lambda x: x[:, 2:3, 4],
    "diagonal": lambda x: x.diagonal(dim1=1, dim2=2),
    "overlapping": lambda x: x.flatten().unfold(0, 4, 1),
    "expanded": lambda x: x[0, :, :1].expand(2, 4, 7),
    "one element expanded": lambda x: x[1, 1, 1].expand(3, 3),
    "0-d": lambda x: x[2, 3, 4],
    "empty slice": lambda x: x[3:],
    "empty": lambda x: x.new_empty(2, 0, 3),
    "channels last": lambda x: x[None].contiguous(memory_format=torch.channels_last),
    "conjugated": lambda x: x.conj(),
    "negated": lambda x: (x * (1 + 2j)).conj().imag,
    "parameter": lambda x: torch.nn.Parameter(x[1].T, requires_grad=x.is_floating_point()),
}


@pytest.fixture(params=["zip", "legacy"])
def reread(request, tmp_path):
    def save_and_locate(content, **options):
        torch.save(content, tmp_path / "x.pt", _use_new_zipfile_serialization=request.param == "zip", **options)
        return locate_tensor(str(tmp_path / "x.pt"))

    return save_and_locate


def assert_holds(stored, tensor):
    wide = "complex128" if tensor.is_complex() else "float64"
    expected = tensor.detach().to(getattr(torch, wide)).resolve_conj().resolve_neg().numpy()
    with np.errstate(invalid="ignore"):  # a signalling NaN
        np.testing.assert_array_equal(stored.read().astype(wide), expected, strict=True)
        in_blocks = [value for block in stored.blocks(7) for value in block.astype(wide)]
    np.testing.assert_array_equal(in_blocks, expected.ravel())


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, change(name.partition("/")[2], content))


@pytest.mark.parametrize("dtype", DENSE, ids=str)
def test_every_dtype_that_torch_can_save_is_read_back(reread, dtype):
    raw = np.random.default_rng(0).integers(0, 2 if dtype is torch.bool else 256, (8, 128), np.uint8)
    tensor = torch.from_numpy(raw).view(dtype)
    try:
        torch.save(tensor, io.BytesIO())
    except (KeyError, RuntimeError):
        assert find_dtype(str(dtype)) is None or torch.__version__ < "2.3"  # whose formats held fewer
        return

    stored = reread(tensor)

    assert (stored.dtype, stored.shape) == (find_dtype(str(dtype)), tensor.shape)
    if not stored.dtype.name.endswith(("complex32", "e5m3fnu")):  # which NumPy lacks, so they are widened
        assert stored.read().tobytes() == raw.tobytes()
    if str(dtype) == f"torch.{stored.dtype.name}":  # the others are packed bits, with no values to compare
        assert_holds(stored, tensor)
        assert_holds(reread(tensor[1:, 1::2].T), tensor[1:, 1::2].T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64, torch.complex128], ids=str)
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_reads_as_the_values_that_it_shows(reread, view, dtype):
    values = torch.arange(60).reshape(3, 4, 5) * (1 - 3j if dtype.is_complex else 1)
    tensor = VIEWS[view](values.float() if view == "negated" else values.to(dtype))

    assert_holds(reread(tensor), tensor)


@pytest.mark.parametrize("name", ["qint8", "quint8", "qint32"])
def test_a_quantized_tensor_reads_as_the_values_that_it_stands_for(reread, name):
    tensor = torch.quantize_per_tensor(torch.tensor([-1.0, 0.0, 2.5]), 0.5, 10, getattr(torch, name))

    assert reread(tensor).read().tolist() == [-1.0, 0.0, 2.5]


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_pickle_protocol_is_read(reread, protocol):
    assert reread(torch.arange(3), pickle_protocol=protocol).read().tolist() == [0, 1, 2]


@pytest.mark.parametrize("wrap", [torch.nn.Parameter, torch.clone])
def test_a_tensor_that_hangs_on_the_saved_one_is_not_taken_for_it(tmp_path, wrap):
    path, tensor = str(tmp_path / "x.pt"), wrap(torch.ones(3))
    tensor.main_grad = torch.zeros(3)

    torch.save(tensor, path)
    assert_holds(locate_tensor(path), tensor)

    torch.save(tensor, path, _use_new_zipfile_serialization=False)
    assert_holds(locate_tensor(path), tensor)


def test_a_storage_on_an_npu_is_read_like_any_other(tmp_path):
    path = tmp_path / "x.pt"
    torch.save(torch.arange(3.0), path)
    rewrite(path, lambda _, content: content.replace(b"\x03\0\0\0cpu", b"\x05\0\0\0npu:0"))

    assert b"npu:0" in path.read_bytes()
    assert locate_tensor(str(path)).read().tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["bool", "bfloat16", "float16", "float32", "int64", "complex64", "complex128"])
def test_a_file_from_a_big_endian_machine_reads_as_torch_reads_it(tmp_path, name):
    path, dtype = tmp_path / "x.pt", getattr(torch, name)
    tensor = (torch.arange(6) * (1 + 2j)).to(dtype).reshape(2, 3).T
    word = f"u{tensor.element_size() // (2 if dtype.is_complex else 1)}"
    changes = {"byteorder": lambda _: b"big", "data/0": lambda raw: np.frombuffer(raw, word).byteswap().tobytes()}
    torch.save(tensor, path)
    rewrite(path, lambda member, content: changes.get(member, bytes)(content))

    assert torch.equal(torch.load(path), tensor)
    assert_holds(locate_tensor(str(path)), tensor)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(2, 2).state_dict(), "holds a dictionary"),
        (lambda: [torch.ones(1)], "holds a list"),
        (lambda: torch.nn.Linear(2, 2), "names torch.nn.modules.linear.Linear"),
        (lambda: torch.eye(2).to_sparse(), "no part of a dense tensor"),
        (lambda: torch.ones(2, device="meta"), "no part of a dense tensor"),
    ],
)
def test_anything_but_one_dense_tensor_is_refused_by_name(reread, make, message):
    with pytest.raises(TensorFileError, match=message):
        reread(make())


def test_a_file_that_was_compressed_afterwards_is_refused(tmp_path):
    torch.save(torch.ones(3), tmp_path / "x.pt")
    rewrite(tmp_path / "x.pt", lambda _, content: content, zipfile.ZIP_DEFLATED)

    with pytest.raises(TensorFileError, match="compressed"):
        locate_tensor(str(tmp_path / "x.pt"))


def test_a_file_cut_at_any_byte_is_refused(reread, tmp_path):
    reread(torch.arange(6.0))
    whole = (tmp_path / "x.pt").read_bytes()
    for length in range(len(whole)):
        (tmp_path / "x.pt").write_bytes(whole[:length])
        with pytest.raises(TensorFileError):
            locate_tensor(str(tmp_path / "x.pt"))


@pytest.mark.slow
def test_damage_to_any_byte_raises_nothing_but_a_tensor_file_error(reread, tmp_path):
    reread(torch.arange(6.0).reshape(2, 3).T)
    whole = (tmp_path / "x.pt").read_bytes()
    for index, byte in enumerate(whole):
        for flipped in (0x01, 0x80):
            (tmp_path / "x.pt").write_bytes(whole[:index] + bytes([byte ^ flipped]) + whole[index + 1 :])
            with contextlib.suppress(TensorFileError):
                locate_tensor(str(tmp_path / "x.pt")).read()


@pytest.mark.skipif(torch.__version__ < "2.3", reason="saves no dtype by its name")
def test_a_dtype_of_a_later_pytorch_is_named(tmp_path):
    torch.save(torch.zeros(2, dtype=torch.uint16), path := tmp_path / "x.pt")
    rewrite(path, lambda _, content: content.replace(b"uint16", b"uint24"))

    with pytest.raises(TensorFileError, match="uint24"):
        locate_tensor(str(path))

"""`save`, `save_grad` and `step`: tensors that a script saves by name, with no debugger, in PyNative mode."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msprobe.core.errors import UserError
from msprobe.core.files.output import writing_into
from msprobe.core.files.reading import PathLike, user_path

if TYPE_CHECKING:
    from msprobe.capture.array_files import Folders

_step = 0
_folders: dict[Path, "Folders"] = {}  # by `save_dir`
_numbers: Counter[Path] = Counter()  # of this step's files, by their path up to the name


def save(save_dir: PathLike, name: str, data: object) -> None:
    """Save a tensor, or each one in a nest of them, as `save_dir/stepN/rankR/NAME_DTYPE_COUNT.npy`."""
    from msprobe.capture.array_files import Folders, arrays_in, file_stem, write_array
    from msprobe.mindspore.host_copies import current_rank, to_array

    _require_pynative_mode()
    root, stem, arrays = user_path(save_dir).absolute(), file_stem(name), list(arrays_in(data, to_array))
    if not arrays:
        raise UserError(f"{name} holds no tensor", remedy="give a tensor, or a list, tuple or dictionary of them")
    with writing_into(root):
        folder = _folders.setdefault(root, Folders(root)).claim(Path(f"step{_step}", f"rank{current_rank() or 0}"))
        for keys, array in arrays:
            path = folder / ".".join((stem, *keys))
            write_array(folder, f"{path.name}_{array.dtype.name}_{_numbers[path]}", array)
            _numbers[path] += 1


def save_grad(save_dir: PathLike, name: str, data: Any) -> Any:
    """Return a tensor to use in place of `data`. Its gradient will be saved as `save` does, named `NAME_grad`."""
    import mindspore

    _require_pynative_mode()
    if not isinstance(data, mindspore.Tensor):
        raise UserError(f"save_grad was given a {type(data).__name__}", remedy="give one tensor, and use the result")

    def save_and_pass_on(gradient: Any) -> Any:
        save(save_dir, f"{name}_grad", gradient)
        return gradient

    return mindspore.ops.InsertGradientOf(save_and_pass_on)(data)


def step() -> None:
    """End this step of `save` and `save_grad`. The next one has a folder of its own."""
    global _step
    _step += 1
    _numbers.clear()


def _require_pynative_mode() -> None:
    import mindspore

    if mindspore.get_context("mode") != mindspore.PYNATIVE_MODE:
        raise UserError("MindSpore is in graph mode", "run in PyNative mode, or save with mindspore.ops.TensorDump")

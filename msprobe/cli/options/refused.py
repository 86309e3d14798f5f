"""The options of mindstudio-probe's `compare` that msprobe leaves out, each with what to do instead."""

from collections.abc import Sequence
from itertools import takewhile

from msprobe.core.errors import UserError

_OFFLINE_MODEL = (
    "msprobe does not run ONNX or OM models",
    "dump both with mindstudio-probe's offline_dump, in an environment of its own, and compare with -m offline_data",
)
_MODES = {
    "atb": (
        "msprobe does not pair the operators of two ATB dumps",
        "compare two of their tensors with msprobe compare TARGET.bin BENCH.bin",
    ),
    "torchair": (
        "msprobe does not pair TorchAir's GE and FX dumps",
        "compare two GE dumps with -m offline_data, or record the model in eager mode with PrecisionDebugger",
    ),
    "offline_model": _OFFLINE_MODEL,
}
_OPTIONS = {
    **dict.fromkeys(("--input_data", "--input_shape", "--output_size", "--dym_shape_range"), _OFFLINE_MODEL),
    **dict.fromkeys(("-ofs", "--onnx_fusion_switch"), _OFFLINE_MODEL),
    "--config": (
        "msprobe does not multiply tensors by rotation matrices",
        "read the tensors with msprobe.load, save the products as .npy files, and compare those",
    ),
}


def refuse_left_out_options(words: Sequence[str]) -> None:
    """Raise `UserError` for the first word that asks for something left out.

    The parser does not know these options: `--output_size` would make the abbreviation `--output` ambiguous.
    """
    options = list(takewhile(lambda word: word != "--", words))
    for word, following in zip(options, [*options[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        mode = value if equals else following
        if flag in ("-m", "--mode") and mode in _MODES:
            raise UserError(f"{flag} {mode} is left out: {_MODES[mode][0]}", _MODES[mode][1])
        if flag in _OPTIONS:
            raise UserError(f"{flag} is left out: {_OPTIONS[flag][0]}", _OPTIONS[flag][1])

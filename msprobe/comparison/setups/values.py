"""Whether two values of a setting mean the same, however they are spelled."""

import posixpath
import re
from contextlib import suppress

_WORDS: dict[str, object] = {
    "true": True,
    "false": False,
    "none": None,
    "null": None,
    "nan": "nan",
    **dict.fromkeys(("nccl", "hccl"), "nccl"),  # each device has only one of them
    **dict.fromkeys(("bf16", "bfloat16", "torch.bfloat16"), "bfloat16"),
    **dict.fromkeys(("fp16", "float16", "torch.float16"), "float16"),
    **dict.fromkeys(("fp32", "float32", "torch.float32"), "float32"),
}
_NUMBERED_DEVICE = re.compile(r"(cuda|npu|xpu|mlu|cpu):\d+")
_PATH = re.compile(r"[\w./$~+-]+")
_LIST = re.compile(r"[\[(]([^\[\]()]*)[\])]")


def are_equal(target: object, bench: object) -> bool:
    """Say whether two values are the same: `1e-4` is `0.0001`, `"True"` is true, and `cuda:0` is `cuda:1`."""
    return _meaning(target) == _meaning(bench)


def are_same_version(target: object, bench: object) -> bool:
    """Say whether two versions are the same. `2.1.0+cpu` is `2.1.0`, but not `2.1.0+cu121`."""
    (release, _, build), (other_release, _, other_build) = str(target).partition("+"), str(bench).partition("+")
    return release == other_release and (build == other_build or not build or not other_build)


def _meaning(value: object) -> object:
    if isinstance(value, list | tuple):
        items = [_meaning(item) for item in value]
        return items[0] if len(items) == 1 else items
    if isinstance(value, float) and value != value:
        return "nan"
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if device := _NUMBERED_DEVICE.fullmatch(text):
        return device[1]
    if listed := _LIST.fullmatch(text):
        return _meaning([item.strip(" '\"") for item in listed[1].split(",") if item.strip()])
    if "," in text and not re.search(r"[\s\[(]", text):  # `q_proj,v_proj`
        return [_meaning(item) for item in text.split(",")]
    if "/" in text and _PATH.fullmatch(text):
        return posixpath.normpath(text)
    for number in (int, float):  # integers first, since a float cannot hold every seed
        with suppress(ValueError):
            return number(text)
    return text

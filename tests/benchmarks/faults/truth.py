"""Finds the call at fault: the first at which the target differs bitwise from its control run."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from unrecorded import values

MODULE_CALL = re.compile(r"(Module\..+)\.(forward|backward|parameters_grad)\.(\d+)")


class Dump:
    """One rank's record of one step."""

    def __init__(self, side: Path, step: int, rank: int) -> None:
        # A single process writes procPID, not rank0.
        self._folder = sorted((side / f"step{step}").iterdir())[rank]
        self.calls: dict[str, dict] = json.loads((self._folder / "dump.json").read_text())["data"]
        self.parents: dict[str, str | None] = json.loads((self._folder / "construct.json").read_text())

    def tensors(self, call: str) -> dict[str, np.ndarray]:
        files = self._folder / "dump_tensor_data"
        return {name: values(torch.load(files / name, weights_only=True)) for name in _files(self.calls.get(call))}


class Divergence(NamedTuple):
    step: int
    position: int
    rank: int
    call: str


def first_divergence(folder: Path, steps: int, ranks: int) -> Divergence | None:
    """All ranks run the same calls, so the earliest position also tells on which rank it began."""
    for step in range(steps):
        if found := [d for rank in range(ranks) if (d := _divergence_on_rank(folder, step, rank))]:
            return min(found)
    return None


def _divergence_on_rank(folder: Path, step: int, rank: int) -> Divergence | None:
    target, control = Dump(folder / "target", step, rank), Dump(folder / "control", step, rank)
    for position, (call, twin) in enumerate(zip(target.calls, control.calls, strict=False)):
        if _fingerprint(target, call) != _fingerprint(control, twin):
            return Divergence(step, position, rank, call)
    return None


def _fingerprint(dump: Dump, call: str) -> tuple:
    # Planting a kernel fault wraps a module's `forward`, which hides the names of its arguments from the recorder.
    record = {key: value for key, value in dump.calls[call].items() if key != "argument_names"}
    return call, json.dumps(record), [array.tobytes() for array in dump.tensors(call).values()]


def acceptable_calls(folder: Path, origin: Divergence) -> list[str]:
    """The call itself, and the records of the innermost module around it for the same pass."""
    target = Dump(folder / "target", origin.step, origin.rank)
    # A backward call's recorded parent is whichever module hook fired last, so ask its forward call.
    forward_call = origin.call.replace(".backward", ".forward")
    module = MODULE_CALL.fullmatch(origin.call) or MODULE_CALL.fullmatch(target.parents.get(forward_call) or "")
    names = [origin.call]
    if module:
        passes = ["forward"] if ".forward" in origin.call else ["backward", "parameters_grad"]
        names += [f"{module[1]}.{direction}.{module[3]}" for direction in passes]
    return [name for name in dict.fromkeys(names) if name in target.calls]


def fault_and_noise(folder: Path, origin: Divergence) -> dict[str, float | None]:
    """Relative errors of the tensor that the fault hit hardest. None where no finite number describes one."""
    target, control, bench = (
        Dump(folder / side, origin.step, origin.rank).tensors(origin.call) for side in ("target", "control", "bench")
    )
    if not target:
        return {"fault_error": None, "noise_error": None}
    worst = max(target, key=lambda name: _relative_error(target[name], control.get(name)))
    errors = {
        "fault_error": _relative_error(target[worst], control.get(worst)),
        "noise_error": _relative_error(control.get(worst), bench.get(worst)),
    }
    return {name: error if np.isfinite(error) else None for name, error in errors.items()}


def _relative_error(actual: np.ndarray | None, expected: np.ndarray | None) -> float:
    if actual is None or expected is None or actual.shape != expected.shape:
        return np.inf
    differs = actual != expected  # equal infinities, as in a mask, are no error
    if not differs.any():
        return 0.0
    with np.errstate(all="ignore"):
        error = np.linalg.norm((actual - expected)[differs]) / np.linalg.norm(expected[np.isfinite(expected)])
    return np.inf if np.isnan(error) else float(error)


def _files(value: object) -> Iterator[str]:
    if isinstance(value, dict) and "data_name" in value:
        yield value["data_name"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _files(item)

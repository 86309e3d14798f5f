"""`compare --replay` changes the verdict of calls that have no NumPy reference."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from dump_builder import record_pair

import msprobe
from msprobe.operators.table import find_operator
from msprobe.replay.compare import doubtful_calls
from msprobe.replay.workers import Replayer

X, NOISE = np.random.default_rng(0).standard_normal((2, 16, 16))


def computed(name, x):
    assert find_operator(f"Torch.{name}").reference is None
    return getattr(torch, name)(torch.tensor(x, dtype=torch.float64)).numpy().astype(np.float32)


def widened(dump, number, x, is_target):
    """The target's tensor has been through float16."""
    x = x.astype(np.float32)
    narrow = x.astype(np.float16) if is_target else x
    dump.forward(f"Tensor.float.{number}.forward", [narrow], [narrow.astype(np.float32)])
    return narrow.astype(np.float32)


def amplifier(dump, is_target):
    """A correct inverse of a matrix that is nearly singular."""
    left, sizes, right = np.linalg.svd(X)
    x = widened(dump, 0, left * np.append(sizes[:-1], 0.002) @ right, is_target)
    dump.forward("Torch.inverse.0.forward", [x], [computed("inverse", x)])


def fault_below_the_noise(dump, is_target):
    x = widened(dump, 0, X, is_target)
    dump.forward("Torch.i0.0.forward", [x], [computed("i0", x) * np.float32(1 + 2e-4 * is_target)])


@pytest.fixture
def replayed(monkeypatch):
    """The names of the calls that were replayed, once for each time."""
    names, check = [], Replayer.check
    monkeypatch.setattr(
        Replayer, "check", lambda self, calls: names.extend(c.name for c in calls) or check(self, calls)
    )
    return names


@pytest.mark.slow
def test_a_replay_clears_a_correct_amplifier(tmp_path):
    sides = record_pair(tmp_path, amplifier)

    assert msprobe.compare(*sides).verdict == "error"
    assert msprobe.compare(*sides, replay=True).verdict == "pass"


@pytest.mark.slow
def test_a_replay_fails_a_fault_below_the_noise_and_runs_once_for_each_side(tmp_path, replayed):
    sides = record_pair(tmp_path, fault_below_the_noise)
    assert msprobe.compare(*sides).verdict == "pass"

    (finding,) = msprobe.compare(*sides, replay=True).findings

    assert (finding.call, finding.evidence, finding.wrong_side) == ("Torch.i0.0.forward", "replay", "target")
    assert "the bench right" in finding.replay and replayed.count("Torch.i0.0") == 2


def test_the_most_doubtful_calls_go_first_and_the_report_says_that_others_were_left(tmp_path, replayed, monkeypatch):
    def record(dump, is_target):
        x = widened(dump, 1, NOISE, is_target)
        dump.forward("Torch.i0.0.forward", [x], [computed("i0", x)])
        amplifier(dump, is_target)

    monkeypatch.setattr(doubtful_calls, "MAX_CALLS", 1)

    comparison = msprobe.compare(*record_pair(tmp_path, record), replay=True)

    assert (comparison.verdict, set(replayed)) == ("pass", {"Torch.inverse.0"})
    assert "only the 1 most doubtful" in repr(comparison)


@pytest.mark.slow
def test_calls_that_cannot_be_repeated_keep_their_verdicts(tmp_path):
    def record(dump, is_target):
        x = X.astype(np.float32)
        kept = np.random.default_rng(int(is_target)).random(x.shape) < 0.5
        dump.forward("Functional.dropout.0.forward", [x, 0.5, True], [x * kept * np.float32(2)])
        dump.forward("NPU.npu_custom.0.forward", [-x], [x * np.float32(3 + is_target)])

    sides = record_pair(tmp_path, record)

    before, after = (msprobe.compare(*sides, replay=replay).findings for replay in (False, True))
    assert len(before) == 2 and [(f.call, f.message) for f in after] == [(f.call, f.message) for f in before]

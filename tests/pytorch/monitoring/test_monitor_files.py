"""The folder of a monitored run: resumed, run again, shared, killed, full or damaged."""

import copy
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from recordings import since
from watched_trainings import Run, assert_close, make_training, train

from msprobe import UserError
from msprobe.dump.curves.find_runs import is_monitored_run, open_run
from msprobe.dump.curves.part_format import VERSION
from msprobe.pytorch import monitor

STORED = Path(__file__).parents[2] / "surface/stored"


def watch(folder, steps, training=None, **options):
    training = training or make_training()
    with monitor(*training, folder, **options):
        train(*training, steps)
    return training


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("lost_steps", [[], [3, 4]])
def test_a_resumed_run_finds_its_step_by_the_weights(tmp_path, kind, lost_steps):
    watch(tmp_path / "whole", range(4), make_training(kind))
    training = watch(tmp_path / "resumed", range(3), make_training(kind))
    checkpoint = copy.deepcopy(training)
    if lost_steps:
        watch(tmp_path / "resumed", lost_steps, training)
    before = contents(tmp_path / "resumed/rank0")
    watch(tmp_path / "resumed", [3], checkpoint)

    assert np.array_equal(Run(tmp_path / "resumed").block.sketches, Run(tmp_path / "whole").block.sketches)
    assert before.items() <= contents(tmp_path / "resumed/rank0").items()


@since("2.3")
@pytest.mark.parametrize(("resumed_at", "is_changed"), [(1, False), (2, False), (3, False), (3, True)])
def test_skipped_steps_count_in_a_resume(tmp_path, resumed_at, is_changed):
    training, scaler = make_training(), torch.amp.GradScaler("cpu")
    with monitor(*training, tmp_path):
        train(*training, range(resumed_at), scaler, overflows=[1])
        checkpoint = copy.deepcopy(training)
        train(*training, range(resumed_at, 4), scaler, overflows=[1])
    checkpoint[0][0].bias.data += is_changed  # then only the optimizer's count is left
    watch(tmp_path, [resumed_at], checkpoint)

    assert Run(tmp_path).steps[-1] == resumed_at


def test_in_a_new_folder_the_optimizer_or_the_caller_gives_the_step(tmp_path):
    training = watch(tmp_path / "first", range(3))
    watch(tmp_path / "counted", [3], training)
    watch(tmp_path / "given", [4], training, first_step=70)

    assert (Run(tmp_path / "counted").steps, Run(tmp_path / "given").steps) == ([3], [70])


def test_a_monitor_that_is_started_again_numbers_on(tmp_path):
    training = make_training()
    watching = monitor(*training, tmp_path, first_step=5)
    for _ in range(2):
        with watching:
            train(*training, range(2))

    assert Run(tmp_path).steps == [5, 6, 7, 8]


@pytest.mark.parametrize("rate", [0.1, 0.0])
def test_a_second_run_moves_the_first_aside(tmp_path, caplog, rate):
    watch(tmp_path, range(3), make_training(lr=rate))
    first = contents(tmp_path / "rank0")
    watch(tmp_path, range(2), make_training(lr=rate))
    watch(tmp_path, range(1), make_training(lr=0.5))

    assert [Run(tmp_path / name).steps for name in ("earlier1", "earlier2", "")] == [[0, 1, 2], [0, 1], [0]]
    assert contents(tmp_path / "earlier1/rank0") == first and "is now in" in caplog.text


def test_ranks_come_from_the_environment_and_those_of_a_larger_job_move_with_it(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in "02":
        monkeypatch.setenv("RANK", rank)
        watch(tmp_path, [0])
    ranks, missing = open_run(tmp_path)
    assert (list(ranks), missing) == ([0, 2], [1])

    monkeypatch.delenv("RANK")
    watch(tmp_path, [0])
    assert (list(open_run(tmp_path)[0]), list(open_run(tmp_path / "earlier1")[0])) == ([0], [0, 2])


def in_child(work):
    """Run `work` in a fork, which has all imports already, and return its exit code."""
    if torch.cuda.is_available():
        pytest.skip("autograd refuses to run in a fork once it has started threads for devices")
    child = multiprocessing.get_context("fork").Process(target=lambda: (torch.set_num_threads(1), work()))
    child.start()
    child.join()
    return child.exitcode


def test_a_second_process_gets_a_folder_of_its_own_and_the_steps_can_be_read_meanwhile(tmp_path):
    training = make_training()
    with monitor(*training, tmp_path):
        train(*training, [0])
        assert in_child(lambda: watch(tmp_path, range(3), training, first_step=0)) == 0
        assert Run(tmp_path).steps == [0]
        train(*training, [1])

    assert (Run(tmp_path).steps, Run(tmp_path / "run2").steps) == ([0, 1], [0, 1, 2])


def test_a_killed_run_opens_and_goes_on(tmp_path):
    def train_and_die():
        monitor(*(training := make_training()), tmp_path).start()
        train(*training, range(3))
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(train_and_die) == -signal.SIGKILL and Run(tmp_path).steps == [0, 1, 2]
    train(*(training := make_training()), range(2))
    watch(tmp_path, [2, 3], training)
    assert Run(tmp_path).steps == [0, 1, 2, 3]


@pytest.mark.parametrize("room", [0, 20_000])
def test_a_full_disk_stops_the_monitor_and_not_the_training(tmp_path, room):
    def train_on_small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        training = make_training()
        with monitor(*training, tmp_path / "full"), monitor(*training, tmp_path / "second"):
            train(*training, range(20))

    assert in_child(train_on_small_disk) == 0 and is_monitored_run(tmp_path / "full")
    if room:
        run = Run(tmp_path / "full")
        assert 3 < len(run.steps) < 20 and run.description.failure == "the monitor stopped: File too large"
    else:
        with pytest.raises(UserError, match=r"wrote no step .* full disk"):
            Run(tmp_path / "full")


@pytest.fixture
def part(tmp_path):
    watch(tmp_path, range(3))
    return tmp_path / "rank0/part00000.steps"


def test_a_cut_file_has_its_whole_steps(part, tmp_path):
    content = part.read_bytes()
    part.write_bytes(content[:-1])
    assert Run(tmp_path).steps == [0, 1]
    for length in (0, 5, 16, 300, content.index(b"}\n") + 9):
        part.write_bytes(content[:length])
        with pytest.raises(UserError, match="holds no step yet"):
            Run(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"PK\3\4" + content, "is no file of a monitored run"),
        (lambda content: content.replace(b"steps 1", b"steps 2", 1), "has format version 2"),
        (lambda content: content.replace(b'"channels"', b'"chan"', 1), "header .* is damaged"),
        (lambda content: content.replace(b'"world_size": 1', b'"world_size": 99999999999', 1), "header .* is damaged"),
        (lambda content: content.replace(b"\n", b"\r\n"), "damaged"),
        (lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "damaged at step 2"),
    ],
)
def test_a_damaged_file_is_named_and_does_not_stop_the_next_run(part, tmp_path, damage, message):
    part.write_bytes(damage(part.read_bytes()))
    with pytest.raises(UserError, match=message):
        Run(tmp_path)

    watch(tmp_path, [0])
    assert Run(tmp_path).steps == [0]


def test_todays_monitor_agrees_with_the_stored_sample_of_each_version(tmp_path):
    model, optimizer = make_training()
    for weight in model.parameters():
        weight.data = torch.arange(weight.numel()).add(1).cos().view_as(weight)
    watch(tmp_path, range(2), (model, optimizer))

    assert (STORED / f"steps-{VERSION}").is_dir()
    for stored in map(Run, STORED.glob("steps-*")):
        assert stored.channels == Run(tmp_path).channels
        for field in ("elements", "norms", "sketches"):
            assert_close(getattr(Run(tmp_path).block, field), getattr(stored.block, field), 1e-4)
        assert stored.setting(0, "lr") == pytest.approx([0.1, 0.1])

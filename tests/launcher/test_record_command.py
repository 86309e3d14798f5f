"""`msprobe record` as a command: its options, the processes that it records, its exit status and its messages."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import venv
from importlib.util import find_spec

import pytest
from command import MSPROBE, run

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
LOOP = """
import torch
def work(calls=5):
    model = torch.nn.Linear(2, 2)
    for _ in range(calls):
        model(torch.ones(2))
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(text, *options, python=(sys.executable,)):
    with open("script.py", "w") as file:
        file.write(text)
    return run("record", *options, "-o", "dump", "--", *python, "-m", "script")


def places(tmp_path):
    return sorted(f"{path.parent.name}/{path.name[:4]}" for path in tmp_path.glob("dump/step*/*"))


def headers(tmp_path):
    return [json.loads(path.read_text()) for path in sorted(tmp_path.glob("dump/step*/*/dump.json"))]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-o dump", "no command"),
        ("-- python train.py", "no folder"),
        ("-o dump -- no-such-program", "cannot run no-such-program"),
        ("--step 3-1 -o dump -- python", "runs backwards"),
        ("--config absent.json -o dump -- python", "absent.json"),
        ("--config debug.json -- python", "call its save()"),
        ("-o debug.json -- python", "debug.json"),
        ("-o earlier -- python", "holds an earlier recording"),
    ],
)
def test_bad_input_is_refused_before_the_command_starts(tmp_path, words, message):
    (tmp_path / "earlier/step0").mkdir(parents=True)
    (tmp_path / "debug.json").write_text('{"level": "debug", "dump_path": "dump"}')
    ran = run("record", *words.split())

    assert ran.status == 2 and message in ran.stderr


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("exit(7)", 7), ("import os; os.kill(os.getpid(), 9)", 137)])
def test_the_status_is_the_scripts_and_an_empty_dump_is_explained(ending, status):
    ran = record(ending)

    assert ran.status == status
    assert "nothing was recorded" in ran.stderr and "never imported PyTorch" in ran.stderr


def test_a_python_that_ignores_the_environment_is_named_as_the_cause():
    assert "no Python that reads PYTHONPATH" in record("", python=(sys.executable, "-E")).stderr


def test_a_python_without_msprobe_still_runs_the_script(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "torch.py").touch()
    ran = record("import torch", python=(tmp_path / "other/bin/python",))

    assert ran.status == 0 and "cannot load this msprobe" in ran.stderr and "other/bin/python" in ran.stderr


def test_the_script_keeps_its_arguments_its_path_and_its_sitecustomize(tmp_path, monkeypatch, capfd):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'mine'; print('started')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    code = "import sys, sitecustomize; print(sys.argv, sys.path, sitecustomize.MARK)"
    command = [sys.executable, "-c", code, "compare", "-o", "x", "--", "--step", "two words"]
    subprocess.run(command, check=True)
    bare = capfd.readouterr()

    assert run("record", "-o", "dump", "--", *command).status == 0
    assert capfd.readouterr() == bare


COUNTS_SIGNALS = """
import signal, sys, time
seen = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: seen.append(number))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.3)
sys.exit(sum(seen))
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_script(number):
    command = [*MSPROBE, "record", "-o", "dump", "--", sys.executable, "-c", COUNTS_SIGNALS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(number)

        assert process.wait(30) == number


@pytest.mark.slow
def test_ctrl_c_reaches_the_script_once():
    words = [*MSPROBE[1:], "record", "-o", "dump", "--", sys.executable, "-c", COUNTS_SIGNALS]
    terminal = pytest.importorskip("pexpect").spawn(sys.executable, words)
    terminal.expect("ready")
    terminal.sendintr()
    terminal.read()

    assert terminal.wait() == signal.SIGINT


@needs_torch
@pytest.mark.slow
class TestWithPyTorch:
    def test_by_default_two_steps_are_recorded_and_a_crash_marks_its_step(self, tmp_path):
        assert record(f"{LOOP}work()").status == 0
        assert [(h["task"], h["level"], "incomplete" in h) for h in headers(tmp_path)] == [
            ("statistics", "mix", False)
        ] * 2

        os.rename("dump", "first")
        assert record(f"{LOOP}work(2); 1 / 0").status == 1
        assert [header.get("incomplete") for header in headers(tmp_path)] == [
            None,
            "the run was interrupted by ZeroDivisionError",
        ]

    def test_options_override_the_config_and_the_script_may_change_its_folder(self, tmp_path):
        config = {"dump_path": "unused", "level": "L0", "step": [3], "enable_dataloader": True}
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "inner").mkdir()
        record(f"import os; os.chdir('inner'){LOOP}work()", "--config", "config.json", "--task", "tensor")

        assert places(tmp_path) == ["step3/proc"]
        assert [(header["task"], header["level"]) for header in headers(tmp_path)] == [("tensor", "L0")]

    @pytest.mark.parametrize(("task", "steps"), [("overflow_check", 5), ("free_benchmark", 0)])
    def test_tasks_with_defaults_of_their_own(self, tmp_path, capfd, task, steps):
        ran = record(f"{LOOP}work()", "--task", task)

        assert (ran.status, ran.stderr, len(places(tmp_path))) == (0, "", steps)
        assert ("step 1: 0 of " in capfd.readouterr().err) == (task == "free_benchmark")

    @pytest.mark.parametrize(
        ("text", "options", "cause"),
        [
            ("torch.nn.ReLU()(torch.ones(1))", [], "no nn.Module with parameters was called"),
            ("work()", ["--step", "9"], "its last was step 4"),
            ("work()", ["--rank", "1"], "no selected rank ran the model"),
        ],
    )
    def test_an_empty_dump_is_explained(self, text, options, cause):
        ran = record(LOOP + text, *options)

        assert ran.status == 0 and "nothing was recorded" in ran.stderr and cause in ran.stderr

    def test_the_layout_names_the_model_as_the_records_do(self, tmp_path):
        record("import torch; torch.nn.DataParallel(torch.nn.Linear(2, 3))(torch.ones(1, 2))", "--level", "L0")

        layout = json.loads(next(tmp_path.glob("dump/step0/*/layout.json")).read_text())
        assert layout["parameters"] == {"weight": {"shape": [3, 2]}, "bias": {"shape": [3]}}
        assert [each["name"] for each in layout["passes"]] == ["Model.root.Linear.forward.0"]

    def test_a_scripts_own_debugger_is_left_alone(self, tmp_path):
        text = "from msprobe.pytorch import PrecisionDebugger\ndebugger = PrecisionDebugger(dump_path='own')"
        ran = record(f"{text}{LOOP}with debugger:\n    work()")

        assert ran.status == 0 and "PrecisionDebugger of its own" in ran.stderr
        (own,) = tmp_path.glob("own/step*/*/dump.json")
        assert "Functional.linear.4.forward" in json.loads(own.read_text())["data"]

    def test_workers_and_helpers_that_run_a_model_are_not_recorded(self, tmp_path):
        text = """
            import multiprocessing, subprocess, sys
            if __name__ == "__main__":
                for method in ("fork", "spawn"):
                    (helper := multiprocessing.get_context(method).Process(target=work)).start()
                    helper.join()
                work(1)
                list(torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=lambda _: work()))
                subprocess.run([sys.executable, "-c", "import script; script.work()"], check=True)
        """
        assert record(LOOP + textwrap.dedent(text)).status == 0
        assert places(tmp_path) == ["step0/proc"] and "incomplete" not in headers(tmp_path)[0]

    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_ranks_that_the_script_starts_itself_are_recorded(self, tmp_path, method):
        text = f"""
            import os, socket, torch.distributed as dist
            os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
            def rank_main(rank):
                dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
                dist.barrier()
                work(1)
            if __name__ == "__main__":
                torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="{method}")
        """
        assert record(LOOP + textwrap.dedent(text)).status == 0
        assert sorted(os.listdir("dump/step0")) == ["rank0", "rank1"]
        assert ["incomplete" in header for header in headers(tmp_path)] == [False, False]

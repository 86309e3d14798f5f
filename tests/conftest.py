import importlib.util
import json
import os
import shutil
import subprocess

import pytest

# The tests' tensors are tiny, and threads that wait for each other on busy cores make them many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A test file in another folder that needs PyTorch calls `pytest.importorskip("torch")` before its imports.
collect_ignore = [] if importlib.util.find_spec("torch") else ["pytorch"]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        help="make new tensors on this device, and run tests/device too: stand-in, or a real one such as cuda or npu",
    )


def pytest_configure(config):
    if name := config.getoption("--device"):
        import torch

        if name == "stand-in":
            import stand_in_device

            stand_in_device.install()
        elif name.startswith("npu"):
            import torch_npu  # noqa: F401
        torch.set_default_device("npu" if name == "stand-in" else name)


def pytest_ignore_collect(collection_path, config):
    return (collection_path == config.rootpath / "tests/device" and not config.getoption("--device")) or None


def pytest_runtest_setup(item):
    if item.config.getoption("--device") and (mark := item.get_closest_marker("host_only")):
        pytest.skip(*mark.args)


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    """Keeps the shell's history and the key of `--resume` out of the developer's home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def configure(tmp_path):
    """Makes the process's PyTorch debugger, in place of any earlier one. Keywords go into the task's section."""
    from msprobe.pytorch import PrecisionDebugger

    def configure(task="statistics", level="mix", name="dump", common=(), **section):
        PrecisionDebugger.close()
        content = {"task": task, "level": level, "dump_path": str(tmp_path / name), task: section, **dict(common)}
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return PrecisionDebugger(tmp_path / f"{name}.json")

    yield configure
    PrecisionDebugger.close()


@pytest.fixture
def record(configure, tmp_path):
    """Records `work()` as one step."""
    from recordings import Recording

    def record(work, model=None, name="dump", level=None, **settings):
        debugger = configure(name=name, level=level or ("L1" if model is None else "mix"), **settings)
        with debugger.start(model):
            result = work()
        debugger.step()
        return Recording(tmp_path / name, result=result)

    return record


@pytest.fixture
def no_earlier_optimizers(monkeypatch):
    """Hides the optimizers that other tests have left alive from the counting of steps."""
    import torch

    from msprobe.pytorch.record import loop_hooks

    find = loop_hooks.live_instances
    earlier = find(torch.optim.Optimizer)
    monkeypatch.setattr(loop_hooks, "live_instances", lambda kind: [x for x in find(kind) if x not in earlier])


@pytest.fixture(scope="session")
def resave(tmp_path_factory):
    """Opens a file in LibreOffice, and returns the path of the file that it saves, by default a workbook."""
    if not shutil.which("soffice") and not os.environ.get("CI"):
        pytest.skip("needs LibreOffice")
    home = tmp_path_factory.mktemp("libreoffice")

    def convert(path, kind="xlsx"):
        folder = tmp_path_factory.mktemp("resaved")
        command = ["soffice", f"-env:UserInstallation={home.as_uri()}", "--headless", "--convert-to", kind]
        subprocess.run([*command, "--outdir", folder, path], check=True, capture_output=True)
        return folder / f"{path.stem}.{kind.partition(':')[0]}"

    return convert


@pytest.fixture(scope="module")
def browser():
    if not os.environ.get("CI"):
        pytest.importorskip("selenium")
    from browser import Browser, find_programs

    if not all(find_programs()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver")
    browser = Browser()
    yield browser
    browser.driver.quit()

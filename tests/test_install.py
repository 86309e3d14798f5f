"""Each way to install, into a new environment outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
HAS_COMPILER = bool(shutil.which((sysconfig.get_config_var("CC") or "cc").split()[0]))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="uses the POSIX layout of an environment"),
]
needs_compiler = pytest.mark.skipif(not HAS_COMPILER and not os.environ.get("CI"), reason="no C compiler")


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, folder, borrow_dependencies=True):
        self.folder, self.python = folder, folder / "venv/bin/python"
        venv.create(folder / "venv", symlinks=True)
        (self.packages,) = folder.glob("venv/lib/*/site-packages")
        self._borrow = borrow_dependencies

    def install(self, *arguments, **variables):
        options = ["--no-compile", "--no-deps"] if self._borrow else ["--no-compile"]
        pip = sys.executable, "-m", "pip", "--python", self.python
        run(*pip, "install", *options, *arguments, cwd=self.folder, **variables)
        if self._borrow:
            # As plain folders: their own .pth files, which lead back to the checkout, are not read.
            (self.packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def evaluate(self, module, attribute):
        return run(self.python, "-c", f"import {module}; print({module}.{attribute})", cwd=self.folder).strip()

    def assert_demo_runs(self, kernel):
        command = self.python.with_name("msprobe")
        assert Path(self.evaluate("msprobe", "__file__")).resolve().is_relative_to(self.packages.resolve())
        assert f"({kernel} kernel)" in run(command, "--version", cwd=self.folder)
        run(command, "demo", "-o", "out", cwd=self.folder)
        (summary,) = self.folder.glob("out/summary_*.json")
        found = json.loads(summary.read_text())
        assert (found["verdict"], found["coverage"]["unreadable"]) == ("error", 0)
        assert "matmul" in found["findings"][0]["call"]
        assert list(self.folder.glob("out/compare_result_*.xlsx"))


def copy_source(folder):
    """Without what was built in place, which would stand in for a kernel that failed to build."""
    built = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")
    shutil.copytree(CHECKOUT / "msprobe", folder / "msprobe", ignore=built)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    source = copy_source(tmp_path_factory.mktemp("source"))
    run(sys.executable, "-m", "build", cwd=source)
    return {path.suffix: path for path in (source / "dist").iterdir()}


def test_the_sdist_holds_the_c_source_and_the_wheel_holds_every_module(dist):
    with tarfile.open(dist[".gz"]) as sdist, zipfile.ZipFile(dist[".whl"]) as wheel:
        in_sdist, in_wheel = {name.partition("/")[2] for name in sdist.getnames()}, set(wheel.namelist())

    assert "msprobe/core/statistics/_kernel.c" in in_sdist
    assert {name for name in in_sdist if name.endswith(".py")} | {"msprobe/py.typed"} <= in_wheel


@needs_compiler
def test_a_wheel_runs_the_demo_on_the_c_kernel(tmp_path, dist):
    environment = Environment(tmp_path)
    environment.install(dist[".whl"])

    environment.assert_demo_runs("C")


@needs_compiler
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_an_install_from_a_git_url_runs_the_demo_on_the_c_kernel(tmp_path):
    source = copy_source(tmp_path / "source")
    shutil.copy(CHECKOUT / ".gitignore", source)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], ["commit", "-m", "source"]):
        run(*git, *words, cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    environment = Environment(tmp_path)
    environment.install(f"git+{source.as_uri()}")

    environment.assert_demo_runs("C")


def test_without_a_compiler_it_installs_and_runs_the_demo_on_numpy(tmp_path):
    environment = Environment(tmp_path)
    environment.install(copy_source(tmp_path / "source"), CC="/nonexistent")

    environment.assert_demo_runs("NumPy")


@needs_compiler
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 1.26 ends at Python 3.12")
def test_naming_numpy_in_the_command_keeps_an_installed_numpy_1_26(tmp_path, dist):
    """Also the proof that the declared dependencies are enough: this environment borrows none."""
    environment = Environment(tmp_path, borrow_dependencies=False)
    environment.install("numpy==1.26.3")  # not the last of its line, so that any upgrade shows
    environment.install(dist[".whl"], "numpy<2")

    assert environment.evaluate("numpy", "__version__") == "1.26.3"
    environment.assert_demo_runs("C")

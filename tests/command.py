"""Running the `msprobe` command, and reading what it wrote."""

import contextlib
import csv
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import openpyxl

from msprobe.cli.main import main

MSPROBE = [sys.executable, "-m", "msprobe"]  # for tests that need a process of its own


def run_on_full_disk(folder, *words, room=64):
    """In a process of its own, which can write no file of more than `room` bytes."""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # Python would leave cut-off files in its cache
    command = [*MSPROBE, *map(str, words)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, preexec_fn=limit)
    return Ran(done.returncode, done.stdout, done.stderr)


class Ran(NamedTuple):
    status: int
    stdout: str
    stderr: str
    folder: Path | None = None

    @property
    def summary(self):
        (path,) = self.folder.glob("summary_*.json")
        return json.loads(path.read_text())

    @property
    def tables(self):
        return sorted(self.folder.rglob("*compare_result_*"))

    @property
    def rows(self):
        """Those of the only table, by the target's name."""
        (path,) = self.tables
        return {row["NPU Name"]: row for row in read_table(path)}

    @property
    def names(self):
        """Of all result files, with `TS` for the time stamp."""
        files = [path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file()]
        return sorted(f"{path.as_posix().rpartition('_')[0]}_TS{path.suffix}" for path in files)


def run(*words):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = main([str(word) for word in words])
        except SystemExit as usage:
            status = usage.code
    return Ran(status, stdout.getvalue(), stderr.getvalue())


def compare(scratch, target, bench, *options, form="paths"):
    """By one of the three command lines, `paths`, `-i` or `-tp`, into a new folder under `scratch`."""
    home = Path(tempfile.mkdtemp(dir=scratch))
    (home / "input.json").write_text(json.dumps({"npu_path": str(target), "bench_path": str(bench)}))
    sides = {"paths": [target, bench], "-i": ["-i", home / "input.json"], "-tp": ["-tp", target, "-gp", bench]}[form]
    return run("compare", *sides, "-o", home / "out", *options)._replace(folder=home / "out")


def read_table(path):
    """The rows of a CSV file or of a workbook's first sheet, as dictionaries."""
    if path.suffix == ".csv":
        with path.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))
    header, *rows = openpyxl.load_workbook(path).worksheets[0].values
    return [dict(zip(header, row, strict=True)) for row in rows]

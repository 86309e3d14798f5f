import json

import pytest
from recordings import Recording

from msprobe.pytorch import PrecisionDebugger


@pytest.fixture
def configure(tmp_path):
    """Makes the process's debugger, in place of any earlier one. Keywords go into the task's section."""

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

    def record(work, model=None, name="dump", level=None, **settings):
        debugger = configure(name=name, level=level or ("L1" if model is None else "mix"), **settings)
        with debugger.start(model):
            result = work()
        debugger.step()
        return Recording(tmp_path / name, result=result)

    return record

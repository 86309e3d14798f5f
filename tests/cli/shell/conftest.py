import numpy as np
import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    np.save("a.npy", np.arange(20, dtype=np.float32).reshape(4, 5) / 4)
    return tmp_path

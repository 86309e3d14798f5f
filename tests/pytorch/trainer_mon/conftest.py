import pytest

from msprobe.pytorch.monitor.collectors.training import WatchedTraining


@pytest.fixture(autouse=True)
def stop_monitors(monkeypatch):
    """Scripts never stop these monitors, but their wrappers must not reach other tests."""
    started, start = [], WatchedTraining.__init__
    monkeypatch.setattr(WatchedTraining, "__init__", lambda self, *args: start(self, *args) or started.append(self))
    yield
    for training in reversed(started):
        training.close()

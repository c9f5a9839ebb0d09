import signal

import pytest


@pytest.fixture
def bare_machine(tmp_path, monkeypatch):
    """An empty home and working folder, and no data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("JAXNETS_DATA", raising=False)


@pytest.fixture(autouse=True)
def _ctrl_c_is_heard():
    """A test run that was started in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)

import pytest


@pytest.fixture
def unchecked(monkeypatch):
    """Skips the exporter's check, which compiles the model at several sizes."""
    monkeypatch.setattr("jaxnets.interop._onnx.check.check", lambda *arguments: None)

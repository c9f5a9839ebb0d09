import signal

import jax
import pytest

from tests.training import job


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The job's result on one device, and its folder."""
    folder = tmp_path_factory.mktemp("unbroken")
    return job.fit(folder=folder, checkpoint_seconds=0, devices=jax.devices()[:1]), folder


@pytest.fixture(autouse=True)
def _ctrl_c_is_heard():
    """A test run that was started in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def _one_device():
    with jax.default_device(jax.devices()[0]):
        yield

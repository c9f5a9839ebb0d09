import jax
import pytest

from tests.training import job


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The job's result on one device, and its folder."""
    folder = tmp_path_factory.mktemp("unbroken")
    return job.fit(folder=folder, checkpoint_seconds=0, devices=jax.devices()[:1]), folder

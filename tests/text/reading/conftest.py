import pytest

import jaxnets as jn


@pytest.fixture
def save(tmp_path):
    def save(data, name="data.csv"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return save


@pytest.fixture
def read(save):
    return lambda data, name="data.csv", **options: jn.text.read(save(data, name), **options)

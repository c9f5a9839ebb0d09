import jax
import numpy as np
import optax
import pytest

import jaxnets as jn
from jaxnets.layers._embedding import PackedBags
from jaxnets.training._data import Arrays, Batch, Shuffled
from jaxnets.training._placement import Placement
from tests.support import Linear
from tests.training import job

DATA = Arrays.of((np.zeros((50, 2), np.float32), np.zeros(50, np.float32)))


@pytest.mark.slow
def test_four_devices_give_the_result_of_one(unbroken):
    """With batch norm, dropout, clipping, sparse rows and short last batches."""
    result = job.fit()
    job.assert_same(result, unbroken[0], 1e-4)
    assert not any(leaf.committed for leaf in jax.tree.leaves((result.params, result.state)))


@pytest.mark.parametrize(
    ("size", "devices", "shares"),
    [(8, None, [2] * 4), (6, None, [2] * 3), (7, None, [7]), (8, slice(2, 4), [4] * 2)],
)
def test_a_batch_goes_to_as_many_devices_as_divide_it(size, devices, shares, capsys):
    placement = Placement(
        devices and jax.devices()[devices], Shuffled(DATA, size, None), size, True
    )
    x = jax.device_put(placement.split(DATA.batch(np.arange(size), size)).x)
    assert [len(shard.data) for shard in x.addressable_shards] == shares
    assert not devices or x.devices() == set(jax.devices()[devices])
    assert ("a multiple of 4" in capsys.readouterr().err) == (size != 8)


def test_packed_bags_stay_on_one_device():
    class Packed(job.Watched):
        def batch(self, rows, size):
            return Batch(PackedBags(np.zeros((8, 16), int), np.arange(8), 8), np.zeros(8, int))

    data = Packed(job.TRAIN)
    batch = Placement(None, Shuffled(data, 8, None), 8, True).split(data.batch(None, 8))
    assert len(jax.device_put(batch.y).devices()) == 1


def test_params_may_come_from_any_device():
    params = jax.device_put({"weight": np.ones((2, 1), np.float32)}, jax.devices()[3])
    usual = {"loss": lambda a, b: a**2, "key": jax.random.key(0), "progress": False}
    options = {"optimizer": optax.sgd(0.25), "params": params, "devices": jax.devices()[:2]}
    result = jn.fit(Linear(2, 1), (np.eye(2, dtype=np.float32), np.zeros(2)), **usual | options)
    assert result.params["weight"].tolist() == [[0.75], [0.75]]
    assert params["weight"].tolist() == [[1], [1]]


@pytest.mark.parametrize("devices", [[], 2, ["cpu"], jax.devices()[:1] * 2])
def test_mistakes(devices):
    with pytest.raises(ValueError, match="devices: expected distinct"):
        Placement(devices, Shuffled(DATA, 8, None), 8, False)

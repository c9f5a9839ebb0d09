import functools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxnets as jn
from jaxnets.training import Batch
from jaxnets.training._sparse import Selector
from tests.support import Linear

pytestmark = pytest.mark.usefixtures("_one_device")
KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
MASK = RANDOM.random((12, 6)) < 0.7
# Rows 1 to 8 repeat within bags and across them; 0 and 19 appear only under the mask.
IDS = np.where(MASK, RANDOM.integers(1, 9, MASK.shape), RANDOM.choice([0, 19, 99], MASK.shape))
LABELS = RANDOM.integers(0, 3, len(IDS))
MODEL = jn.Sequential(jn.EmbeddingBag(20, 4), Linear(4, 3))


def train(model, optimizer, **options):
    usual = {"loss": jn.kernels.cross_entropy, "epochs": 2, "batch_size": 3, "progress": False}
    return jn.fit(
        model, (IDS, LABELS, MASK), optimizer=optimizer, key=KEY, **usual | options
    ).params


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        (MODEL, optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(0.5))),
        # Unlike Adagrad's, these updates are in proportion to the clipping.
        (MODEL, optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(20.0))),
        (jn.EmbeddingBag(20, 3, "idf"), optax.adagrad(0.5)),
        # The path of the second "table" ends in that of the first.
        (
            jn.Sequential(jn.EmbeddingBag(20, 20), jn.Sequential(Linear(20, 3, "table"))),
            optax.adagrad(0.5),
        ),
    ],
    ids=["clipped-adagrad", "clipped-sgd", "bare", "namesake"],
)
def test_equals_dense_training(model, optimizer, capsys):
    sparse, dense = (train(model, optimizer, sparse=sparse) for sparse in (True, False))
    jax.tree.map(functools.partial(assert_allclose, atol=1e-5), sparse, dense)
    assert "whole table" not in capsys.readouterr().err


class Shifting:
    def apply(self, params, x, **options):
        return super().apply(params, x - 1, **options)


class ShiftedModel(Shifting, jn.Sequential):
    pass


class ShiftedBag(Shifting, jn.EmbeddingBag):
    pass


@pytest.mark.parametrize(
    "model",
    [ShiftedModel(jn.EmbeddingBag(8, 3)), jn.Sequential(ShiftedBag(8, 3))],
    ids=["outer", "inner"],
)
def test_a_subclass_that_changes_the_ids_trains_the_rows_that_it_reads(model):
    sparse, dense = (train(model, optax.sgd(0.5), sparse=sparse) for sparse in (True, False))
    assert_allclose(sparse["0"]["table"], dense["0"]["table"], atol=1e-6)


def test_rows_that_are_not_read_stay_put_under_adamw():
    params = MODEL.init(KEY)
    after = train(MODEL, optax.adamw(0.1, weight_decay=0.5), params=params, sparse=True)
    moved = np.any(after["0"]["table"] != params["0"]["table"], axis=1)
    assert_array_equal(np.flatnonzero(moved), np.arange(1, 9))


def test_an_optimiser_that_needs_the_whole_table_names_the_remedy():
    with pytest.raises(TypeError, match="sparse=False"):
        train(MODEL, optax.sm3(0.1), sparse=True)


def test_the_step_works_in_place_with_no_temporary_as_large_as_the_table():
    model, optimizer = jn.EmbeddingBag(1 << 20, 4, "idf"), optax.adamw(0.1)
    batch, table_bytes = Batch(IDS, LABELS, MASK), 16 << 20
    trainer = jn.Trainer(model, loss=jn.kernels.cross_entropy, optimizer=optimizer)
    training, rows = jax.eval_shape(trainer.init, KEY), Selector(model)(batch)
    compiled = jax.jit(trainer._step, donate_argnums=0).lower(training, batch, rows, KEY).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < table_bytes / 100
    assert memory.alias_size_in_bytes >= 3 * table_bytes


def test_a_small_shape_has_one_size_and_large_shapes_do_not_disturb_each_other():
    select = Selector(jn.Embedding(1 << 20, 1))

    def size(length, distinct):
        return len(select(Batch(np.arange(length)[None] % distinct, None))[0].ids)

    assert [size(4096, 1), size(64, 64), size(4096, 4096)] == [4096, 64, 4096]
    first = size(20000, 1000)
    assert 1000 <= first < 2000 < size(30000, 9000)
    assert size(20000, 1010) == size(20000, 5) == first


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.sgd(0.5), 4),
        optax.chain(optax.sgd(0.5), optax.apply_every(4)),
        optax.lookahead(optax.sgd(0.5), 4, 0.5),
        optax.contrib.schedule_free_sgd(0.5),
        optax.multi_transform({"0": optax.lamb(0.1), "1": optax.sgd(0.1)}, {"0": "0", "1": "1"}),
        optax.adafactor(optax.linear_schedule(0, 100, 1000)),
    ],
    ids=["multi-steps", "apply-every", "lookahead", "schedule-free", "lamb", "adafactor"],
)
def test_an_optimiser_that_looks_across_steps_or_rows_gives_the_dense_result(optimizer, capsys):
    sparse, dense = (train(MODEL, optimizer, sparse=sparse) for sparse in (True, False))
    jax.tree.map(assert_array_equal, sparse, dense)
    assert capsys.readouterr().err.count("updates the whole table") == 1

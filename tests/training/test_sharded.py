"""Parameters that are split over a mesh train, save and predict as they do on one device."""

import contextlib
import errno
import functools
import shutil

import jax
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxnets as jn
from jaxnets._io import shards
from jaxnets._transforms.layout import Layout
from jaxnets._trees import by_path
from tests.layers.support import KEY, assert_trees_close, normal, random_params
from tests.support import FIXTURES

IDS = np.random.default_rng(0).integers(0, 24, (22, 7))
DATA = IDS[:, :-1], IDS[:, 1:], np.arange(6) < IDS[:, :1] % 6 + 1
BLOCK = jn.TransformerBlock(
    16, 4, 32, causal=True, rotary=True, gated=True, kv_heads=2, dropout=0.1
)
MODEL = jn.remat(jn.LanguageModel(jn.Embedding(24, 16), jn.Scan(BLOCK, 2)))
OPTIONS = {"loss": jn.kernels.cross_entropy, "optimizer": optax.adam(0.01, eps=1e-3), "ema": 0.5}
QUERY = "body/1_attention/0_query/weight"
SMALL, ROWS = jn.MLP([8, 16, 4]), (normal(16, 8), np.arange(16) % 4)


def mesh(*sizes, mode=AxisType.Explicit):
    return jax.make_mesh(sizes, ("data", "model")[: len(sizes)], (mode,) * len(sizes))


def fit(model=MODEL, data=DATA, **options):
    usual = {"key": KEY, "batch_size": 8, "epochs": 2, "validation": data, "progress": False}
    return jn.fit(model, data, **OPTIONS | usual | options)


def small(**options):
    return fit(SMALL, ROWS, **options)


@functools.cache
def alone(function):
    return function(devices=jax.devices()[:1])


def assert_same(result, expected):
    trees = ((own.params, own.opt_state, own.history) for own in (result, expected))
    assert_trees_close(*jax.device_get(list(trees)), 2e-4)


def share_of_a_device(tree):
    arrays = jax.tree.leaves(tree)
    return sum(a.addressable_shards[0].data.nbytes for a in arrays) / sum(a.nbytes for a in arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "query", "share"),
    [
        ({"sharding": "fsdp"}, P(None, "data", None), 0.251),
        ({"sharding": "tensor"}, P(None, None, "model"), 0.45),
        ({"sharding": ["fsdp", "tensor"], "mesh": (2, 2)}, P(None, "data", "model"), 0.26),
    ],
    ids=["fsdp", "tensor", "both"],
)
def test_a_language_model_matches_one_device(options, query, share):
    result = fit(**options | {"mesh": mesh(*options["mesh"]) if "mesh" in options else None})
    assert_same(result, alone(fit))
    assert by_path(result.params)[QUERY].sharding.spec == query
    assert share_of_a_device((result.params, result.last)) < share


@pytest.mark.slow
@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_parameters_that_come_sharded_stay_so_and_are_left_alone(mode):
    grid, first = mesh(2, 2, mode=mode), jax.device_get(SMALL.init(jax.random.fold_in(KEY, 0)))
    specs = {"0": {"weight": P(None, "model"), "bias": P()}, "1": {}}
    specs["2"] = {"weight": P("model", "data"), "bias": P()}
    with jax.set_mesh(grid):
        params = jax.device_put(first, specs)
        half = small(params=params, epochs=1, key=jax.random.key(0))
        result = small(start=half, epochs=1, callbacks=lambda _, params: {"n": len(params)})
    assert_trees_close(jax.device_get((params, result.last[:3])), (first, alone(small).last[:3]))
    for tree in result.params, result.opt_state[0].mu, half.last.params:
        assert tree["2"]["weight"].sharding == params["2"]["weight"].sharding
        assert tree["0"]["bias"].is_fully_replicated


@pytest.mark.slow
def test_fit_inside_an_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        assert_same(small(), alone(small))


@pytest.mark.slow
def test_accumulation_and_a_whole_set():
    total = {"total": lambda outputs, y: outputs.sum()}
    result = small(sharding="fsdp", batch_size=4, accumulate=2, validation_metrics=total)
    found = [record.pop("validation_total", None) for record in result.history]
    assert_same(result, alone(small))
    assert SMALL.apply(jax.device_get(result.params), ROWS[0]).sum() in map(pytest.approx, found)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("way", ["sharding", "jitted init", "params"])
def test_a_trainer_keeps_its_state_split(mode, way):
    grid, single = mesh(2, 2, mode=mode), jn.Trainer(SMALL, **OPTIONS)
    trainer = jn.Trainer(SMALL, mesh=grid, sharding=("tensor", "fsdp"), **OPTIONS)
    with jax.set_mesh(grid) if way != "sharding" else contextlib.nullcontext():
        first = (jax.jit(trainer.init) if way == "jitted init" else trainer.init)(KEY)
        if way == "params":
            trainer, first = single, single.init(KEY, first.params)
        after, scores = jax.jit(trainer.step)(first, ROWS, KEY)
        scores = scores, trainer.evaluate(after, ROWS, KEY)
    expected, own = jax.jit(single.step)(single.init(KEY), ROWS, KEY)
    assert_trees_close(
        jax.device_get((after, scores)), (expected, (own, single.evaluate(expected, ROWS, KEY)))
    )
    for old, new in zip(*map(jax.tree.leaves, (first, after)), strict=True):
        assert not old.ndim or new.sharding.is_equivalent_to(old.sharding, old.ndim)
    assert share_of_a_device(after) < 0.3


def saving(folder, **options):
    return small(folder=folder, checkpoint_seconds=0, resume=True, **options)


@pytest.mark.slow
def test_a_run_resumes_on_another_mesh_and_on_one_device(tmp_path):
    saving(tmp_path, sharding="fsdp", epochs=None, max_steps=1)
    assert len(list(tmp_path.glob("checkpoint.shards.*"))) == 1
    saving(tmp_path, sharding="tensor", mesh=mesh(2, 2), epochs=None, max_steps=3)
    assert jn.load(tmp_path / "checkpoint.safetensors").metadata == {"step": 3}
    result = saving(tmp_path, devices=jax.devices()[:1], epochs=None, max_steps=4)
    assert_trees_close(result.last[:3], alone(small).last[:3])
    assert not list(tmp_path.glob("checkpoint.shards.*"))
    assert (
        share_of_a_device(saving(tmp_path, sharding="fsdp", epochs=None, max_steps=4).params)
        == 0.25
    )


@pytest.fixture
def saved(tmp_path):
    trainer = jn.Trainer(SMALL, sharding="fsdp", **OPTIONS)
    state, _ = trainer.step(trainer.init(KEY), ROWS, KEY)
    trainer.save(tmp_path, state)
    return trainer, state


def assert_equal(found, expected):
    jax.tree.map(
        functools.partial(np.testing.assert_array_equal, strict=True),
        *jax.device_get((found, expected)),
    )


@pytest.mark.slow
def test_a_trainer_restores_what_it_saved_on_any_mesh(saved, tmp_path):
    for options in {}, {"mesh": mesh(1, 4), "sharding": "tensor"}:
        other = jn.Trainer(SMALL, **OPTIONS, **options)
        assert_equal(restored := other.restore(tmp_path), saved[1])
        other.save(tmp_path, restored)
    assert restored.params["0"]["weight"].sharding == jax.NamedSharding(
        mesh(1, 4), P(None, "model")
    )
    with pytest.raises(
        jn.InputError, match=r"params/0/bias is \(16,\), and this trainer's is \(9,\)"
    ):
        jn.Trainer(jn.MLP([8, 9, 4]), **OPTIONS | {"ema": None}).restore(tmp_path)
    with pytest.raises(jn.InputError, match="a Trainer's state, not a checkpoint of fit"):
        saving(tmp_path)


def test_a_trainer_reads_the_checkpoint_of_fit_and_does_not_replace_it(tmp_path):
    result, trainer = saving(tmp_path, sharding="fsdp"), jn.Trainer(SMALL, **OPTIONS)
    assert_equal((restored := trainer.restore(tmp_path))[:5], result.last[:5])
    with pytest.raises(jn.InputError, match=r"not written by Trainer\.save"):
        trainer.save(tmp_path, restored)


@pytest.mark.parametrize("part", ["write_own_part", "finish"])
def test_a_full_disk_leaves_the_last_state_whole(saved, tmp_path, monkeypatch, part):
    def fill(*arguments, real=getattr(shards, part)):  # noqa: B008
        real(*arguments)
        raise OSError(errno.ENOSPC, "No space left on device")

    (trainer, state), before = saved, sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(shards, part, fill)
    with pytest.raises(OSError, match="No space"):
        trainer.save(tmp_path, trainer.init(KEY))
    assert sorted(tmp_path.rglob("*")) == before
    assert_equal(trainer.restore(tmp_path), state)


def test_damaged_or_missing_shards_are_refused(tmp_path):
    trainer = jn.Trainer(jn.Dense(64, 64), sharding="fsdp", **OPTIONS)
    trainer.save(tmp_path, state := trainer.init(KEY))
    values = np.asarray(state.params["weight"])[0, :2].tobytes()
    for path in (path for path in tmp_path.glob("*.shards.*/**/*") if path.is_file()):
        path.write_bytes(path.read_bytes().replace(values, values[4:] + values[:4]))
    with pytest.raises(jn.InputError, match="params/weight does not match its checksum"):
        trainer.restore(tmp_path)
    shutil.rmtree(tmp_path / "checkpoint.shards.0")
    with pytest.raises(jn.InputError, match=r"checkpoint\.shards\.0, which is missing"):
        jn.load(tmp_path / "checkpoint.safetensors")


def test_saved_shards_of_format_2_still_open():
    trainer = jn.Trainer(jn.Dense(4, 2), loss=optax.squared_error, optimizer=optax.sgd(1.0, 0.5))
    params, _, (momentum, _), step, *_ = trainer.restore(FIXTURES / "sharded_v2")
    assert (params["weight"].ravel().tolist(), params["bias"].tolist()) == ([*range(8)], [8, 9])
    assert (momentum.trace["bias"].tolist(), step) == ([0, 0], 0)


def test_a_checksum_depends_on_the_order_of_values_and_not_on_the_split():
    x = normal(8, 8)
    split = jax.device_put(x, jax.NamedSharding(mesh(2, 2, mode=AxisType.Auto), P("model", "data")))
    sums = shards.checksums([x, split, x.T, x > 0, x.astype(np.complex64), x.astype(np.float64)])
    assert (sums[0], len(set(sums))) == (sums[1], 5)


def test_tensor_parallelism_knows_the_layers():
    body = jn.TransformerBlock(16, 4, kv_heads=1)
    model = jn.LanguageModel(jn.Embedding(25, 16), body, jn.Dense(16, 25))
    small = jn.quantize(model, random_params(model), at="*/4_mlp/*")
    model, params, _ = jn.lora(*small, rank=2, key=KEY, targets=["*/0_query", "*/4_output"])
    specs = by_path(Layout(model, mesh(1, 4), "tensor").specs(params))
    assert {path: spec.index("model") for path, spec in specs.items() if "model" in spec} == {
        "embedding/table": 1,
        "body/1_attention/0_query/base/bias": 0,
        "body/1_attention/0_query/base/weight": 1,
        "body/1_attention/0_query/lora_b/weight": 1,
        "body/1_attention/4_output/base/weight": 0,
        "body/1_attention/4_output/lora_a/weight": 0,
        "body/4_mlp/0/bias": 0,
        "body/4_mlp/0/int8_weight": 1,
        "body/4_mlp/0/scale": 0,
        "body/4_mlp/3/int8_weight": 0,
        "head/weight": 0,
    }


def test_a_pattern_for_a_scan_is_for_one_layer_and_the_last_decides():
    patterns = {"*/weight": P("model"), "*/0_query/weight": P(None, "model")}
    specs = by_path(Layout(MODEL, mesh(2, 2), [patterns, "fsdp"]).specs(random_params(MODEL)))
    assert specs[QUERY] == P(None, None, "model")
    assert specs["body/4_mlp/4_down/weight"] == P(None, "model", None)
    assert specs["body/0_norm/scale"] == P(None, "data")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"sharding": {"0/weight": P("model")}},
            r"0/weight of shape \(6, 6\).* axis 0, of size 6.* 4 devices of 'model'",
        ),
        ({"sharding": "tensor"}, r"0/bias of shape \(6,\).* size 6"),
        (
            {"sharding": {"*/bias": P("x")}, "mesh": mesh(4)},
            "over 'x', and the mesh is {'data': 4}",
        ),
        ({"sharding": {"0/bias": P(None, "data")}}, "fewer axes than the 2"),
        ({"sharding": {"0/kernel": P("data")}}, "'0/kernel' matches nothing"),
        ({"sharding": "tensor", "mesh": mesh(4)}, "expected an axis named 'model'"),
        ({"sharding": ["fsdp", "tensor"]}, r"needs one; pass jax.make_mesh"),
        ({"sharding": "zero3"}, 'expected "fsdp", "tensor"'),
        ({"mesh": mesh(4), "devices": jax.devices()}, "give one of the two"),
    ],
)
def test_a_layout_that_does_not_fit_is_one_line(options, message):
    with pytest.raises(jn.InputError, match=message) as caught:
        fit(jn.MLP([6, 6, 4]), (normal(8, 6), np.zeros(8, int)), **options)
    assert "\n" not in str(caught.value)


def test_heads_are_not_cut():
    with pytest.raises(jn.InputError, match=r"0_query/bias .* of 2 heads, among the 4 devices"):
        jn.Trainer(jn.MultiHeadAttention(16, 2), sharding="tensor", **OPTIONS).init(KEY)


def split_trainer(model=SMALL, **options):
    return jn.Trainer(model, **OPTIONS | options, sharding=["fsdp", "tensor"], mesh=mesh(2, 2))


@pytest.mark.slow
def test_an_ensemble_is_restored_as_it_was_split(tmp_path):
    saved = jax.vmap(split_trainer().init)(jax.random.split(KEY, 2))
    split_trainer().save(tmp_path, saved)
    found = split_trainer().restore(tmp_path)
    assert_trees_close(*jax.device_get([found.params, saved.params]))
    assert found.params["0"]["weight"].sharding.spec == P(None, "data", "model")


@pytest.mark.parametrize("sharding", [None, "fsdp"])
def test_the_file_of_another_model_is_not_called_damaged(tmp_path, sharding):
    other = jn.Trainer(jn.MLP([8, 5, 4]), **OPTIONS, sharding=sharding)
    other.save(tmp_path, other.init(KEY))
    with pytest.raises(jn.InputError, match="cannot be split by"):
        split_trainer().restore(tmp_path)


@pytest.mark.slow
def test_pending_gradients_are_applied_on_an_explicit_mesh():
    optimizer = optax.MultiSteps(optax.adafactor(0.1, min_dim_size_to_factor=4), 2)

    def after(trainer):
        return trainer.for_inference(trainer.step(trainer.init(KEY), ROWS, KEY)[0])[0]

    found = after(split_trainer(optimizer=optimizer, ema=None))
    expected = after(jn.Trainer(SMALL, loss=OPTIONS["loss"], optimizer=optimizer))
    assert_trees_close(jax.device_get(found), expected, 1e-4)
    assert found["0"]["weight"].sharding.spec == P("data", "model")


@pytest.mark.slow
def test_quantizing_keeps_the_shards():
    params = split_trainer(MODEL).init(KEY).params
    model, found, _ = jn.quantize(MODEL, params)
    expected = jn.quantize(MODEL, jax.device_get(params)).params
    assert_trees_close(jax.device_get(found), expected)
    weight = by_path(found)[QUERY.replace("weight", "int8_weight")]
    assert weight.sharding == by_path(params)[QUERY].sharding
    logits = (np.asarray(jn.Predictor(model, own)(DATA[0])) for own in (found, expected))
    assert_trees_close(*logits, 1e-3)


def test_a_pattern_cannot_exclude():
    with pytest.raises(jn.InputError, match="end with '0/weight'"):
        small(sharding={"*/weight": P("data"), "!0/weight": P()})

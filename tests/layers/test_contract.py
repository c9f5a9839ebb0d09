"""What every layer promises, checked on each line of `cases.py`."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxnets as jn
from jaxnets.layers import _registry as registry
from jaxnets.layers._base import BUILT_IN
from tests.layers.cases import CASES
from tests.layers.support import KEY, assert_trees_close, random_params

LENGTHS = np.array([[6, 3, 0], [1, 4, 5]])  # cut to the length of time
SHORT = (0, 1)  # the example that also runs without its padding
AN_ERROR = r"^[A-Z]\w+\(.*expected .*got "  # it may name a child


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: type(case.layer).__name__)


def takes_floats(case):
    return case.x.dtype == np.float32


@functools.cache
def trees(layer):
    return random_params(layer), layer.init_state()


def mask_for(case):
    shape = case.x.shape[:-1] if takes_floats(case) else case.x.shape
    if len(shape) == 2:
        return LENGTHS > 1
    along_time = np.arange(shape[2]) < LENGTHS[..., None]
    return np.broadcast_to(np.expand_dims(along_time, tuple(range(3, len(shape)))), shape)


def spoiled(case):
    """The input, with the worst that padding could hold."""
    if takes_floats(case):
        return np.where(mask_for(case)[..., None], case.x, np.float32([np.nan]))
    return np.where(mask_for(case), case.x, np.int32(10**6))


def kept(layer, y, mask):
    mask = layer.output_mask(mask)
    assert mask is None or (mask.shape, mask.dtype) == (y.shape[:-1], bool)
    return y if mask is None else jnp.where(mask[..., None], y, 0)


def infer(layer, params, state, x, mask=None):
    return kept(layer, layer.apply(params, x, mask=mask, state=state), mask)


def train(layer, params, state, x, mask=None):
    """The kept outputs, the new state, and the gradients for the parameters and a float input."""

    def loss(params, x):
        y, new = layer.apply_train(params, x, key=KEY, mask=mask, state=state)
        y = kept(layer, y, mask)
        return jnp.sin(y.astype(jnp.float32)).sum(), (y, new)

    moving = (0, 1) if jnp.issubdtype(x.dtype, jnp.floating) else (0,)
    gradients, (y, new) = jax.grad(loss, moving, has_aux=True, allow_int=True)(params, x)
    gradients = jax.tree.map(
        lambda g: np.zeros(g.shape, np.int8) if g.dtype == jax.float0 else g, gradients
    )
    return y, new, gradients


def types(tree):
    return jax.tree.map(lambda a: (a.shape, a.dtype), tree)


def refuses(layer, params, state, x, mask, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: layer.apply(params, x, mask=mask, state=state))
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: layer.apply_train(params, x, key=KEY, mask=mask, state=state))


def test_every_built_in_layer_has_a_case():
    ours = {
        cls for cls in registry._CLASSES.values() if cls in BUILT_IN and cls.__name__ != "FromFlax"
    }
    assert ours - {type(case.layer) for case in CASES} == set()


@each(CASES)
def test_is_a_frozen_value_that_survives_a_file(case, tmp_path):
    jn.save(tmp_path / "model", case.layer, *trees(case.layer))
    loaded, *arrays = jn.load(tmp_path / "model")
    assert loaded is not case.layer
    assert {case.layer: "found"}[loaded] == "found"
    jax.tree.map(assert_array_equal, tuple(arrays), trees(case.layer))
    for field in dataclasses.fields(loaded):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(loaded, field.name, 1)


@each(CASES)
def test_an_example_is_the_same_alone_batched_mapped_and_without_its_padding(case):
    layer, mask = case.layer, mask_for(case)
    has_time = mask.ndim > 2 and case.any_length

    @jax.jit
    def ways(params, state, x, mask):
        run = functools.partial(infer, layer, params, state)
        alone = x[SHORT][: LENGTHS[SHORT]] if has_time else x[SHORT]
        unmasked = mask.ndim == 2 or has_time
        return run(x, mask), jax.vmap(run)(x, mask), run(alone, None if unmasked else mask[SHORT])

    batched, mapped, alone = jax.device_get(ways(*trees(layer), spoiled(case), mask))
    assert_trees_close(mapped, batched)
    if has_time and (output_mask := layer.output_mask(mask[SHORT])) is not None:
        assert_trees_close(
            batched[SHORT][np.asarray(output_mask)], alone.reshape(-1, alone.shape[-1])
        )
    else:
        assert_trees_close(batched[SHORT], alone)


@each(CASES)
def test_padding_reaches_no_output_state_or_gradient(case):
    run, mask = jax.jit(functools.partial(train, case.layer)), mask_for(case)
    clean, dirty = (run(*trees(case.layer), x, mask) for x in (case.x, spoiled(case)))
    jax.tree.map(assert_array_equal, dirty, clean)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(dirty))
    assert any(np.any(leaf) for leaf in jax.tree.leaves(dirty[2]))
    if takes_floats(case):
        assert not np.asarray(dirty[2][1])[~mask].any()


@each(CASES)
def test_keeps_dtypes_and_lowers_for_cuda(case):
    params, state = trees(case.layer)
    x = case.x.astype(jnp.bfloat16) if takes_floats(case) else case.x
    dtype = x.dtype if takes_floats(case) else getattr(case.layer, "dtype", None) or np.float32
    both = jax.jit(lambda *args: (infer(case.layer, *args), train(case.layer, *args)))
    lowered = both.trace(params, state, x, mask_for(case)).lower(lowering_platforms=("cuda",))
    y, (trained, new, gradients) = lowered.out_info
    assert all(leaf.dtype in (np.float32, np.int8) for leaf in jax.tree.leaves(params))
    assert types(y) == types(trained) == (y.shape, dtype)
    assert types((gradients[0], new)) == types((params, state))
    calls = re.findall(r"custom_call @(\w+)", lowered.as_text())
    assert [call for call in calls if not call.startswith(("mosaic_gpu", "cu_"))] == []


@each(CASES)
def test_mistakes_name_the_layer_and_give_expected_and_actual(case):
    layer, x, mask = case.layer, case.x, mask_for(case)
    params, state = trees(layer)
    refuses(layer, params | {"odd": x}, state, x, None, ValueError, AN_ERROR + ".*odd")
    refuses(layer, None, state, x, None, ValueError, AN_ERROR + "None")
    refuses(layer, params, state, x, mask.astype(np.int32), TypeError, AN_ERROR + "int32")
    refuses(layer, params, state, x, mask[..., None], ValueError, AN_ERROR + r".*, 1\)")
    if jax.tree.leaves(params):
        deeper = jax.tree.map(lambda a: a[None], params)
        refuses(layer, deeper, state, x, None, ValueError, AN_ERROR + r".*\(1, ")
        if takes_floats(case):  # a width of 1 would broadcast
            refuses(layer, params, state, x[..., :1], None, ValueError, AN_ERROR + r".*, 1\)")
    for missing in [None, {}] if state else []:
        refuses(layer, params, missing, x, None, ValueError, AN_ERROR + ".*init_state")


@pytest.mark.slow
@each(CASES)
def test_new_parameters_give_the_same_eagerly_under_jit_and_nearly_in_bfloat16(case):
    layer = case.layer
    run = functools.partial(infer, layer, layer.init(KEY), layer.init_state())
    narrow = case.x.astype(jnp.bfloat16) if takes_floats(case) else case.x
    jitted, rough = jax.jit(lambda *inputs: tuple(map(run, inputs)))(case.x, narrow)
    assert_trees_close(run(case.x), jitted)
    assert_trees_close(np.float32(rough), np.float32(jitted), 0.06)

"""Times a user's own code, with and without `jn.accelerate`, beside the built-in layers.

Each network is written three ways: with the built-in layers, in plain `jnp`, and in Flax. All read
the built-in model's arrays, so that their results and gradients can be compared.
"""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxnets as jn
from experiments.bench import report
from experiments.bench.race import Contestant, in_jax, normal, race

ROUNDS = 5
BUILT_IN = "Built-in"
Function = Callable[..., Any]  # (params, state, x, training) -> the output and the new state


class Network(NamedTuple):
    model: jn.Layer
    in_jnp: Function
    in_flax: Function
    shape: tuple[int, ...]


def _dense(params: Any, x: Any) -> Any:
    return x @ params["weight"] + params["bias"]


def _dense_for_flax(params: Any, inputs: Any = (-1,), outputs: Any = None) -> dict[str, Any]:
    bias = params["bias"].reshape(outputs or -1)
    return {"kernel": params["weight"].reshape(*inputs, *bias.shape), "bias": bias}


def _mlp(rows: int, *sizes: int) -> Network:
    def layers(params: Any) -> list[Any]:
        return [own for _, own in sorted(params.items()) if own]

    def in_jnp(params: Any, state: Any, x: Any, training: bool) -> Any:
        *hidden, last = layers(params)
        for layer in hidden:
            x = jax.nn.relu(_dense(layer, x))
        return _dense(last, x), state

    class MLP(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            for size in sizes[1:-1]:
                x = nn.relu(nn.Dense(size)(x))
            return nn.Dense(sizes[-1])(x)

    def in_flax(params: Any, state: Any, x: Any, training: bool) -> Any:
        own = {f"Dense_{i}": _dense_for_flax(layer) for i, layer in enumerate(layers(params))}
        return MLP().apply({"params": own}, x), state

    return Network(jn.MLP(sizes, "relu"), in_jnp, in_flax, (rows, sizes[0]))


def _resnet_block(images: int, side: int, width: int) -> Network:
    unit = jn.Conv2D(width, width, 3, padding=1, bias=False), jn.BatchNorm(width)
    relu = jn.Activation("relu")

    @dataclasses.dataclass(frozen=True)
    class BuiltIn(jn.Composite):
        def children(self) -> dict[str, jn.Layer]:
            return dict(zip("01234", (*unit, relu, *unit), strict=True))

        def forward(self, run: Any, x: Any, mask: Any) -> Any:
            return jax.nn.relu(x + run.chain(run.children, x))

    def in_jnp(params: Any, state: Any, x: Any, training: bool) -> Any:
        y = batch = x.reshape(-1, side, side, width)  # a `Predictor` passes one image
        new = {}
        for conv, norm in "01", "34":
            layout = "NHWC", "HWIO", "NHWC"
            y = lax.conv_general_dilated(
                y, params[conv]["weight"], (1, 1), "SAME", dimension_numbers=layout
            )
            used = {"mean": y.mean((0, 1, 2)), "variance": y.var((0, 1, 2))}
            used = used if training else state[norm]
            new[norm] = jax.tree.map(lambda a, b: 0.9 * a + 0.1 * b, state[norm], used)
            y = (y - used["mean"]) / jnp.sqrt(used["variance"] + 1e-5)
            y = y * params[norm]["scale"] + params[norm]["bias"]
            y = jax.nn.relu(y if conv == "0" else batch + y)
        return y.reshape(x.shape), new

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x: Any, training: bool) -> Any:
            conv = functools.partial(nn.Conv, width, (3, 3), use_bias=False)
            norm = functools.partial(nn.BatchNorm, not training, momentum=0.9)
            y = nn.relu(norm(name="1")(conv(name="0")(x)))
            return nn.relu(x + norm(name="4")(conv(name="3")(y)))

    def in_flax(params: Any, state: Any, x: Any, training: bool) -> Any:
        kernels = {name: {"kernel": params[name]["weight"]} for name in "03"}
        running = {name: {"mean": s["mean"], "var": s["variance"]} for name, s in state.items()}
        variables = {"params": params | kernels, "batch_stats": running}
        return Block().apply(variables, x, training, mutable="batch_stats")

    return Network(BuiltIn(), in_jnp, in_flax, (images, side, side, width))


def _transformer_block(rows: int, time: int, width: int, heads: int, causal: bool) -> Network:
    def norm(params: Any, x: Any) -> Any:
        y = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return y * params["scale"] + params["bias"]

    def in_jnp(params: Any, state: Any, x: Any, training: bool) -> Any:
        own, y = params["1_attention"], norm(params["0_norm"], x)
        query, key, value = (
            _dense(own[name], y).reshape(*x.shape[:-1], heads, -1).swapaxes(-3, -2)
            for name in ("0_query", "1_key", "2_value")
        )
        logits = query @ key.mT / (width // heads) ** 0.5
        if causal:
            logits = jnp.where(jnp.tri(time, dtype=bool), logits, -jnp.inf)
        y = (jax.nn.softmax(logits) @ value).swapaxes(-3, -2).reshape(x.shape)
        x = x + _dense(own["4_output"], y)
        y = _dense(params["4_mlp"]["0"], norm(params["3_norm"], x))
        return x + _dense(params["4_mlp"]["3"], jax.nn.gelu(y, approximate=False)), state

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x: Any) -> Any:
            mask = nn.make_causal_mask(x[..., 0]) if causal else None
            attention = nn.MultiHeadDotProductAttention(heads, name="attention")
            x = x + attention(nn.LayerNorm(1e-5, name="0_norm")(x), mask=mask)
            y = nn.Dense(4 * width, name="0")(nn.LayerNorm(1e-5, name="3_norm")(x))
            return x + nn.Dense(width, name="3")(nn.gelu(y, approximate=False))

    def in_flax(params: Any, state: Any, x: Any, training: bool) -> Any:
        given, split = params["1_attention"], (heads, width // heads)
        attention = {
            name[2:]: _dense_for_flax(given[name], outputs=split)
            for name in ("0_query", "1_key", "2_value")
        }
        attention["out"] = _dense_for_flax(given["4_output"], inputs=split)
        mlp = {name: _dense_for_flax(params["4_mlp"][name]) for name in "03"}
        return Block().apply({"params": params | mlp | {"attention": attention}}, x), state

    model = jn.TransformerBlock(width, heads, causal=causal)
    return Network(model, in_jnp, in_flax, (rows, time, width))


NETWORKS: dict[str, Callable[[], Network]] = {
    "MLP 64-128-128-10, 4,096 rows": lambda: _mlp(4096, 64, 128, 128, 10),
    "MLP 784-1024-1024-10, 256 rows": lambda: _mlp(256, 784, 1024, 1024, 10),
    "ResNet block 16x32x32x32": lambda: _resnet_block(16, 32, 32),
    "ResNet block 8x14x14x128": lambda: _resnet_block(8, 14, 128),
    "Transformer block 16x64x128": lambda: _transformer_block(16, 64, 128, 4, False),
    "Transformer block 2x512x256, causal": lambda: _transformer_block(2, 512, 256, 4, True),
}


@dataclasses.dataclass(frozen=True)
class Own(jn.Layer):
    """A user's layer, which computes a network in plain `jnp`."""

    network: Network

    def init(self, key: Any) -> Any:
        return self.network.model.init(key)

    def init_state(self) -> Any:
        return self.network.model.init_state()

    def apply(self, params: Any, x: Any, *, mask: Any = None, state: Any = None) -> Any:
        return self.network.in_jnp(params, state, x, False)[0]


def _prediction(function: Function) -> Function:
    return lambda params, state, x: function(params, state, x, False)[0]


def _gradient(function: Function) -> Function:
    def step(params: Any, state: Any, x: Any) -> Any:
        def loss(params: Any, x: Any) -> Any:
            y, new = function(params, state, x, True)
            return (y**2).mean(), new

        return jax.grad(loss, (0, 1), has_aux=True)(params, x)

    return step


def _check(name: str, contestant: Contestant, expected: Any) -> None:
    """The tolerance is loose because rounding moves a few values across a ReLU's kink."""
    found, wanted = map(jax.tree.leaves, (contestant.function(*contestant.inputs[0]), expected))
    for actual, value in zip(found, wanted, strict=True):
        if not np.linalg.norm(np.asarray(actual) - value) <= 5e-3 * np.linalg.norm(value) + 1e-7:
            raise AssertionError(f"{name} disagrees with float64")


def heats(network: Network) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    """Yields each job's name, and a function that returns its contestants once they are checked."""
    model, seeds = network.model, iter(range(100))

    def random(like: Any) -> Any:
        values = normal(like.shape, next(seeds))
        return values / (like.size / like.shape[-1]) ** 0.5 if like.ndim > 1 else 1 + values / 8

    params, state = jax.tree.map(
        random, jax.eval_shape(lambda: (model.init(jax.random.key(0)), model.init_state()))
    )
    arrays = params, state, normal(network.shape, 100)

    def built_in(params: Any, state: Any, x: Any, training: bool) -> Any:
        if training:
            return model.apply_train(params, x, key=jax.random.key(0), state=state)
        return model.apply(params, x, state=state), state

    def checked(job: Callable[[Function], Function], contestants: Any) -> Any:
        with jax.enable_x64():
            expected = jax.device_get(
                jax.jit(job(network.in_jnp))(*jax.tree.map(np.float64, arrays))
            )
        for name, contestant in contestants.items():
            _check(name, contestant, expected)
        return contestants

    def under_jit(job: Callable[[Function], Function]) -> Any:
        functions = {BUILT_IN: built_in}
        for name, function in ("jnp", network.in_jnp), ("Flax", network.in_flax):
            functions |= {name: function, f"{name}, accelerated": jn.accelerate(function)}
        return checked(job, {name: in_jax(job(f), *arrays) for name, f in functions.items()})

    def in_predictor() -> Any:
        layers = {BUILT_IN: model, "jnp, accelerated": Own(network)}
        predictors = {name: jn.Predictor(layer, params, state) for name, layer in layers.items()}
        return checked(_prediction, {n: Contestant(p, [arrays[2:]]) for n, p in predictors.items()})

    yield "prediction", functools.partial(under_jit, _prediction)
    yield "gradient", functools.partial(under_jit, _gradient)
    yield "Predictor", in_predictor


def main(options: argparse.Namespace) -> None:
    report.print_setting("jax", "flax")
    print("float32; the built-in layers' median in ms, and the others' speed as a share of theirs")
    others, rows = ["jnp", "jnp, accelerated", "Flax", "Flax, accelerated"], []
    for name, make in NETWORKS.items():
        for job, prepare in heats(make()):
            if options.only in (row := f"{name}: {job}"):
                print(row, file=sys.stderr)
                times = race(prepare(), options.rounds or ROUNDS)
                shares = [f"{times[BUILT_IN] / times[a]:.2f}" if a in times else "" for a in others]
                rows.append([row, f"{times[BUILT_IN] * 1e3:.2f}", *shares])
    if not rows:
        sys.exit(f"No row contains {options.only!r}.")
    report.print_table(["Job", BUILT_IN, *others], rows)

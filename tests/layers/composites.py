"""Composites as a user writes them."""

import dataclasses

import jax
import jax.numpy as jnp

import jaxnets as jn


@jn.register
@dataclasses.dataclass(frozen=True)
class Siamese(jn.Composite):
    tower: jn.Layer

    def forward(self, run, x, mask):
        return ((run("tower", x[0]) - run("tower", x[1])) ** 2).sum(-1)


@jn.register
@dataclasses.dataclass(frozen=True)
class Gated(jn.Composite):
    """Makes its own children, has a parameter and a counter of its own, and draws noise."""

    width: int

    def children(self):
        return {"dense": jn.Dense(self.width, self.width), "norm": jn.BatchNorm(self.width)}

    def init(self, key):
        return super().init(key) | {"gate": jnp.zeros(())}

    def init_state(self):
        return super().init_state() | {"passes": jnp.zeros((), jnp.int32)}

    def forward(self, run, x, mask):
        y = jax.nn.sigmoid(run.params["gate"]) * run("norm", run("dense", x), mask)
        if (key := run.key()) is None:
            return y
        run.state["passes"] += 1
        return y + 0.01 * jax.random.normal(key, y.shape)


@jn.register
@dataclasses.dataclass(frozen=True)
class Tagger(jn.Composite):
    """Has two tables, one of which a keyword reads."""

    words: jn.Layer
    kinds: jn.Layer

    def forward(self, run, x, mask, kinds):
        return run("words", x, mask) + run("kinds", kinds, mask)

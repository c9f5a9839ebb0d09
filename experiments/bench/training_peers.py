"""The `burn` preset's training step in PyTorch and in Flax, for the training benchmark."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from experiments.bench.race import ON_GPU, torch
from experiments.bench.short_runs_peer import burn
from jaxnets.training import Batch

WIDTH, HIDDEN, HEADS, LAYERS, LENGTH, CLASSES = 256, 1024, 8, 4, 256, 4
DROPOUT, RATE, DECAY, CLIP = 0.1, 1e-4, 5e-5, 1.0
Step = Callable[[Batch], Any]  # trains on the batch, and gives an array with its loss


def pytorch(vocabulary: int, autocast: bool = False) -> Step:
    nn, device = torch.nn, "cuda" if ON_GPU else "cpu"
    model = burn(vocabulary, CLASSES).to(device)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, RATE, weight_decay=DECAY, fused=True)

    def step(batch: Batch) -> Any:
        ids, labels, mask = (torch.from_numpy(array).to(device) for array in batch[:3])
        with torch.autocast(device, torch.bfloat16, autocast):
            loss = nn.functional.cross_entropy(model(ids, mask), labels.long())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, CLIP, foreach=True)
        optimizer.step()
        return loss.detach()

    return step


class _Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first, self.second = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, dropout_rate=DROPOUT, deterministic=False, decode=False, rngs=rngs
        )
        self.up, self.down = (
            nnx.Linear(WIDTH, HIDDEN, rngs=rngs),
            nnx.Linear(HIDDEN, WIDTH, rngs=rngs),
        )
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.dropout(self.attention(self.first(x), mask=mask[:, None, None, :]))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.second(x)), approximate=False)))


class _Model(nnx.Module):
    def __init__(self, vocabulary: int, rngs: nnx.Rngs) -> None:
        self.tokens, self.places = (nnx.Embed(n, WIDTH, rngs=rngs) for n in (vocabulary, LENGTH))
        self.blocks = nnx.List([_Block(rngs) for _ in range(LAYERS)])
        self.norm, self.head = (
            nnx.LayerNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, CLASSES, rngs=rngs),
        )

    def __call__(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
        x = self.tokens(ids) + self.places(jnp.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x)[:, 0])


def flax(vocabulary: int) -> Step:
    """Builds the step with Flax's defaults.

    These are plain softmax, and one attention dropout mask for all heads and rows.
    """
    model = _Model(vocabulary, nnx.Rngs(0))
    adamw = optax.chain(optax.clip_by_global_norm(CLIP), optax.adamw(RATE, weight_decay=DECAY))
    graph, state = nnx.split((model, nnx.Optimizer(model, adamw, wrt=nnx.Param)))

    @jax.jit(donate_argnums=0)
    def advance(state: Any, batch: Batch) -> tuple[Any, jax.Array]:
        def objective(model: _Model) -> jax.Array:
            logits = model(batch.x, batch.mask)
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch.y).mean()

        model, optimizer = nnx.merge(graph, state)
        loss, gradients = nnx.value_and_grad(objective)(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    def step(batch: Batch) -> Any:
        nonlocal state
        state, loss = advance(state, batch)
        return loss

    return step

"""Every model's training and prediction step, lowered for CUDA."""

import re

import jax
import pytest

from jaxnets.layers import _run

from .models import TRAININGS, steps
from .test_lowering import kernels_in

pytestmark = pytest.mark.slow

# Only attention's softmax, and a loss over many classes, are large enough for a kernel.
# A prediction step ends at the logits.
ATTENTION = {"softmax", "softmax_backward"}, {"softmax"}
LOSS = {"cross_entropy_reduce", "cross_entropy_backward"}
KERNELS = {
    "bag": (set(), set()),
    "lstm": (set(), set()),
    "mnist": (set(), set()),
    "dense": (LOSS, set()),
    **dict.fromkeys(["language", "language-bfloat16"], (ATTENTION[0] | LOSS, ATTENTION[1])),
}


def traced(name):
    return [jax.jit(step).trace(shared, batch) for step, shared, batch in steps(name).values()]


@pytest.mark.parametrize("name", TRAININGS)
def test_the_kernels_that_each_step_calls(name):
    assert tuple(set(kernels_in(step)) for step in traced(name)) == KERNELS.get(name, ATTENTION)


@pytest.mark.parametrize(
    ("backend", "unfused"),
    [("", {"classes"}), ("pallas", set()), ("xla", {"classes", "keys"})],
)
def test_burns_model_has_no_unfused_softmax(monkeypatch, backend, unfused):
    """By default, only the line of four classes is left to XLA, as too short."""
    monkeypatch.setenv("JAXNETS_BACKEND", backend)
    # Unlike StableHLO, HLO has lost its dead code, except across calls, which XLA inlines later.
    monkeypatch.setattr(_run, "traced_once", lambda key, function, /, *a, **k: function(*a, **k))
    text = "".join(s.lower(lowering_platforms=("cuda",)).as_text("hlo") for s in traced("burn"))
    shapes = re.findall(r"\[([\d,]+)\]\S* exponential\(", text)
    others = (shape for shape in shapes if not shape.endswith(",1,1024"))  # GELU's, in a product
    ranks = {shape.count(",") + 1 for shape in others}
    over = {2: "classes", 4: "keys"}
    assert {over[rank] for rank in ranks - {3}} == unfused

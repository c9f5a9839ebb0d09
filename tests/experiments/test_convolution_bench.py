"""The convolution benchmark's contestants compute one function, and its checks can tell."""

import jax
import pytest

import jaxnets as jn
from tests.support import peer

pytestmark = pytest.mark.once

RELU = jn.Activation("relu")
IMAGES = jn.Sequential(
    jn.Conv2D(3, 4, (3, 5), stride=(2, 1), padding=(1, 2)),
    jn.BatchNorm(4),
    jn.Residual(RELU, jn.Conv2D(4, 4, 3, groups=4), RELU),
    jn.MaxPool2D(3, stride=2, padding=1),
    jn.Residual(jn.Conv2D(4, 6, 3, dilation=2), shortcut=jn.Conv2D(4, 6, 1)),
    jn.ConvTranspose2D(6, 4, (4, 3), stride=2, padding=1, groups=2),
    jn.BatchNorm(4),
    jn.Activation("tanh"),
)
SEQUENCES = jn.Sequential(
    jn.ConvTranspose1D(3, 5, 4, stride=2, padding=1, bias=False),
    jn.BatchNorm(5),
    RELU,
    jn.AvgPool1D(3, stride=2, padding=1),
    jn.Conv1D(5, 2, 3, dilation=2),
)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(("model", "shape"), [(IMAGES, (4, 12, 9, 3)), (SEQUENCES, (4, 20, 3))])
def test_all_agree_with_float64(model, shape, gradient):
    peer("torch")
    from experiments.bench import convolution

    heat = convolution.heat(model, shape, gradient)
    for name, contestant in heat.contestants.items():
        contestant.check(name, heat.expected)

    wrong = jax.tree.map(lambda a: a * 1.1 if a.ndim > 1 else a, heat.expected)
    for name, contestant in heat.contestants.items():
        with pytest.raises(AssertionError, match="disagrees with float64"):
            contestant.check(name, wrong)


def test_both_libraries_learn_in_bfloat16():
    peer("torch")
    from experiments.bench import convolution

    given = IMAGES, convolution.random_arrays(IMAGES), convolution.normal((4, 12, 9, 3))
    exact, rounded = (convolution.learners(*given, own) for own in (None, "bfloat16"))
    for name in exact:
        before, after = (own[name].results()["loss"].item() for own in (exact, rounded))
        assert 1e-7 < abs(after / before - 1) < 2e-2

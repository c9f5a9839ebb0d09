"""How a model shows itself: `repr`, and the table."""

import dataclasses
from xml.etree import ElementTree

import jax
import numpy as np
import pytest

import jaxnets as jn
from tests.layers.cases import CASES
from tests.support import Linear


@dataclasses.dataclass(frozen=True)
class Stack(Linear):
    parts: tuple = ()
    secret: int = dataclasses.field(default=0, repr=False)


def cells(model):
    rows = ElementTree.fromstring(model._repr_html_()).iter("tr")
    return [[cell.text or "" for cell in row] for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "Dense(4, 2)",
        "Dense(4, 2, bias=False)",
        "Activation('leaky_relu', slope=0.1)",
        "Conv2D(1, 8, (3, 2), stride=2, padding='valid')",
        "MLP((4, 5, 2), activation=Activation('tanh'))",
        "Sequential(Residual(LayerNorm(4)), Sequential(), GlobalAvgPool1D())",
        "Stack(4, 2, parts=(Dropout(0.1),))",
    ],
)
def test_repr_is_the_call_without_the_defaults(text):
    assert repr(eval(text, vars(jn) | {"Stack": Stack})) == text


def test_every_repr_builds_its_layer():
    names = (
        vars(jax.nn) | vars(jn) | {type(case.layer).__name__: type(case.layer) for case in CASES}
    )
    assert [case.layer for case in CASES if eval(repr(case.layer), names) != case.layer] == []


def test_a_users_own_choices_stand():
    @dataclasses.dataclass(frozen=True)
    class Named(Linear):
        def __repr__(self):
            return "mine"

    @dataclasses.dataclass(frozen=True)
    class Heir(Named):
        pass

    @dataclasses.dataclass(frozen=True, init=False)
    class Square(Linear):
        def __init__(self, size):
            super().__init__(size, size)

    assert repr(Named(1, 1)) == repr(Heir(1, 1)) == "mine"
    assert repr(Square(3)) == "Square(inputs=3, outputs=3)"
    assert repr(Stack(1, 1, secret=5)) == "Stack(1, 1)"


def test_a_deep_model_has_a_short_repr():
    long = jn.Sequential(*(jn.Dense(n, n + 1) for n in range(1, 101)))
    assert repr(long) == (
        "Sequential(Dense(1, 2), Dense(2, 3), Dense(3, 4), <95 more>, Dense(99, 100), "
        "Dense(100, 101))"
    )
    nested = jn.Dense(1, 1)
    for _ in range(5):
        nested = Stack(1, 1, parts=(nested,) * 4)
    assert len(repr(nested)) < 300


def test_the_table_has_each_layer_with_its_shapes_and_count():
    model = jn.Sequential(jn.Embedding(1000, 4), jn.Residual(jn.BatchNorm(4), jn.Dropout(0.1)))
    expected = [
        ["Path", "Layer", "Parameters", "Count"],
        ["", "Sequential", "", "4,008"],
        ["0", "  Embedding(1000, 4)", "table (1000, 4)", "4,000"],
        ["1", "  Residual", "", "8"],
        ["1/0", "    BatchNorm(4)", "bias (4,), scale (4,)", "8"],
        ["1/1", "    Dropout(0.1)", "", "0"],
        ["", "State, not trained", "", "8"],
    ]
    assert cells(model) == expected
    lines = jn.summary(model).splitlines()
    assert [line.split() for line in lines] == [" ".join(row).split() for row in expected]


def test_the_table_allocates_nothing():
    assert cells(jn.Dense(10**6, 10**7, bias=False))[1][3] == "10,000,000,000,000"


def test_names_are_escaped():
    layer = Linear(1, 1, "<b>&")
    assert cells(layer)[1] == ["", "Linear(1, 1, name='<b>&')", "<b>& (1, 1)", "1"]


def test_a_notebook_falls_back_to_repr_where_init_cannot_be_traced():
    class Seeded(Linear):
        def init(self, key):
            return {"weight": np.random.default_rng(np.asarray(jax.random.key_data(key))).random()}

    assert Seeded(1, 1)._repr_html_() is None

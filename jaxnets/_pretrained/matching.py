"""Finds which of a user's layers is each layer of an architecture, or the first that does not fit.

Only what a model computes at inference counts. So its layers may be nested in other `Sequential`s,
stacked in a `Scan`, given adapters or int8 weights, and have other rates of dropout.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnets._errors import InputError
from jaxnets._pretrained.config import CLASSIFYING, Config
from jaxnets._pretrained.names import Entry, Part, entries_of
from jaxnets._pretrained.tensors import Tensors
from jaxnets._trees import name_of, whole
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._activation import Activation
from jaxnets.layers._base import Layer
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._int8 import Int8Dense, Int8Embedding
from jaxnets.layers._lora import LoRA
from jaxnets.layers._paths import subtree
from jaxnets.layers._positions import TokenTypes
from jaxnets.layers._scan import Scan, layer_of
from jaxnets.layers._transformer import TransformerEncoder

# These settings change only how a layer starts or trains, or are checked in its children.
_IGNORED = {
    *("dropout", "hidden_dropout", "momentum", "axis_name", "dtype", "max_length"),
    *("init_scale", "initializer", "layer_scale", "layers", "activation"),
}
_INT8: dict[type, type] = {Int8Dense: Dense, Int8Embedding: Embedding}
_POSITIONS, _TYPES = (f"embeddings.{a}_embeddings.weight" for a in ("position", "token_type"))


class Step(NamedTuple):
    """A layer, its path, and its number in each `Scan` that holds it."""

    layer: Any
    path: str = ""
    numbers: tuple[int, ...] = ()

    def child(self, name: str) -> "Step":
        return Step(self.layer._children[name], f"{self.path}/{name}".lstrip("/"), self.numbers)

    @property
    def base(self) -> "Step":
        return self.child("base") if type(self.layer) is LoRA else self

    def array(self, tree: Any, name: str) -> np.ndarray | None:
        """Returns one of its arrays from the model's parameters or state, if that has it."""
        found = subtree(tree, self.path).get(name)
        return None if found is None else whole(functools.reduce(layer_of, self.numbers, found))


def steps_of(step: Step) -> Iterator[Step]:
    """Yields the layers of a chain in the order that they run, apart from those that do nothing."""
    layer = step.layer
    if type(layer) is Scan:
        for number in range(layer.layers):
            yield from steps_of(Step(layer.block, step.path, (*step.numbers, number)))
    elif type(layer) in (Sequential, TransformerEncoder):
        for name in layer._children:
            yield from steps_of(step.child(name))
    elif not (type(layer) is Dropout or layer == Activation("linear")):
        yield from () if type(layer) is TokenTypes and not layer.count else [step]


class Place(NamedTuple):
    """One array of an architecture: its entry, and the user's layer, tree and name for it."""

    entry: Entry
    step: Step
    is_state: bool
    name: str

    def array(self, given: Checkpoint) -> np.ndarray:
        kind, step = "state" if self.is_state else "params", self.step.base
        array = step.array(getattr(given, kind), self.name)
        if array is None or array.shape != self.entry.shape:
            raise InputError(
                f"expected the {kind} to have {step.path}/{self.name} of shape {self.entry.shape}; "
                f"pass the {kind} that loading or training returned"
            )
        return array


class _Misfit(Exception):
    pass


@dataclasses.dataclass
class Match:
    """An architecture's model with one `head`, and the user's layer for each of its paths.

    `has_types` is False if the user's model has no token types, as an `Encoder`'s has not. `tail`
    has any layers of the user's that follow a bare encoder.
    """

    config: Config
    head: str
    part: Part
    steps: dict[str, Step] = dataclasses.field(default_factory=dict)
    has_types: bool = True
    tail: list[Step] = dataclasses.field(default_factory=list)

    @property
    def class_name(self) -> str:
        return self.config.architecture.heads[self.head].class_name

    def places(self) -> Iterator[Place]:
        for keys, entry in jax.tree.leaves_with_path(entries_of(self.part)):
            layer, _, name = name_of(keys[1:], "/").rpartition("/")
            if layer in self.steps:
                yield Place(entry, self.steps[layer], bool(keys[0].idx), name)

    def folded_into(self, entry: Entry, tensors: Tensors) -> Any:
        """Returns the row of token type 0 if the user's array includes it, and otherwise None."""
        is_folded = not self.has_types and entry.names[0] == _POSITIONS
        return np.asarray(tensors[_TYPES][0], np.float32) if is_folded else None

    def _pair_chains(self, given: Step, wanted: Step, may_go_on: bool = False) -> None:
        ours = list(steps_of(given))[::-1]
        for step in steps_of(wanted):
            if type(step.layer) is TokenTypes and ours and type(ours[-1].layer) is not TokenTypes:
                self.has_types = False
            elif not ours:
                raise _Misfit(f"{given.path or 'the model'} lacks the {step.layer!r} of")
            else:
                self._pair(ours.pop(), step)
        if may_go_on:
            self.tail = ours[::-1]
        elif ours:
            raise _Misfit(f"{_named(ours[-1])}, which is no part of")

    def _pair(self, given: Step, wanted: Step) -> None:
        layer, other = given.base.layer, wanted.layer
        settings = [field.name for field in dataclasses.fields(other)]
        if _INT8.get(type(layer), type(layer)) is not type(other):
            raise _Misfit(f"{_named(given)}, and not the {other!r} of")
        ours, theirs = (getattr(a, "_children", {}) for a in (layer, other))
        if extra := [name for name in ours if name not in theirs]:
            raise _Misfit(f"{_named(given.child(extra[0]))}, which is no part of")
        for name in theirs:
            if name not in ours:
                raise _Misfit(f"{given.path or 'the model'} lacks the {name} of")
            self._pair_chains(given.child(name), wanted.child(name))
        for name in settings:
            if name[0] == "_" or name in theirs or name in _IGNORED or not hasattr(layer, name):
                continue
            if (value := getattr(layer, name)) != getattr(other, name):
                own = f"{given.path or 'the model'} has {name}={value!r}"
                raise _Misfit(f"{own}, and not the {getattr(other, name)!r} of")
        self.steps[wanted.path] = given


def _named(step: Step) -> str:
    return f"{step.path or 'the model'} is {step.layer!r}"


def match(model: Layer, config: Config, accepts_tail: Callable[[list[Step]], bool]) -> Match:
    """Returns the first head with which `model` is the architecture, trying the config's first.

    A classifier may have any number of classes. If no head fits, the model may be the body followed
    by layers of which `accepts_tail` approves.
    """
    heads, tried = config.architecture.heads, list[tuple[int, str]]()
    last = [Step(model), *steps_of(Step(model))][-1].base.layer

    for head in sorted(heads, key=lambda head: head != config.head):
        count = getattr(last, "outputs", None)
        own = config.changed(num_labels=count) if head in CLASSIFYING and count else config
        found = Match(own, head, heads[head].build(own))
        try:
            found._pair_chains(Step(model), Step(found.part.layer))
            return found
        except _Misfit as misfit:
            tried.append((len(found.steps), f"{misfit} this {found.class_name}"))
    found = Match(config, "none", config.body.then())
    with contextlib.suppress(_Misfit):
        found._pair_chains(Step(model), Step(found.part.layer), may_go_on=True)
        if accepts_tail(found.tail):
            return found
    raise InputError(
        f"the model no longer fits its architecture: {max(tried, key=lambda own: own[0])[1]}; undo "
        "that change, or keep the model in jaxnets' own files"
    )

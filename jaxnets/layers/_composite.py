"""Layers made of layers."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import jax
from jax import Array

from jaxnets.layers._base import (
    ANY_KEYWORD,
    OPTIONAL,
    Layer,
    Params,
    State,
    keywords_of,
    note_inference,
    noting_inference,
    open_ended,
    setting,
)
from jaxnets.layers._checks import check_key
from jaxnets_kernels._dense_stack import Step, is_float32, run_steps, widths

# (path, a function that gives the value there, the layer's input and mask if it is an output)
Watch = Callable[[str, Callable[[], Any], tuple[Any, Any] | None], None]


def numbered(layers: Sequence[Layer]) -> dict[str, Layer]:
    """Names by position, padded with zeros so that they sort in order."""
    digits = len(str(len(layers) - 1))
    return {f"{i:0{digits}}": layer for i, layer in enumerate(layers)}


def steps_of(layer: Layer, params: Params, state: State | None) -> list[Step] | None:
    """`apply` as the steps of a dense stack, where the layer's class has `_steps` to say so.

    An inherited `_steps` does not count, since a subclass may have changed `apply`.
    """
    own = vars(type(layer)).get("_steps")
    return own(layer, params, state) if own else None


class _Handover(NamedTuple):
    """What `Composite.apply` must know beyond its arguments, which a subclass may have wrapped."""

    layer: Layer
    watch: Watch | None = None
    prefix: str = ""  # of its children's paths
    training: "Run | None" = None
    carry: dict[str, Any] | None = None  # the pass updates it


_HANDOVER: ContextVar[_Handover | None] = ContextVar("handover", default=None)
IN_CARRIED_PASS = ContextVar("in_carried_pass", default=False)


def watching(layer: Layer, watch: Watch, prefix: str = "") -> Any:
    """In this context, `layer.apply` shows `watch` what each layer inside it gives."""
    return setting(_HANDOVER, _Handover(layer, watch, prefix))


class Run:
    """One pass through a composite, as its `forward` gets it.

    Attributes:
        children: The child layers, by name.
        params: The composite's parameters: each child's under its name, and its own.
        state: Its state, likewise. In training, what this holds at the end is the new state.
        training: Whether this is `apply_train`.
        carry: In `Composite.run` its carry, likewise, which `forward` may update; otherwise None.
    """

    def __init__(self, _layer: "Composite", params: Params, state: Any, key: Array | None) -> None:
        self.children, self.params, self.state = _layer._children, params, dict(state or {})
        self.training = key is not None
        self.carry: dict[str, Any] | None = None
        self._carried: set[str] = set()  # the children that have moved their carry on
        self._layer, self._key = _layer, key
        self._drawn = collections.Counter[str | None]()
        self._passing: Iterable[str] = ()  # keywords that only some children may take
        self._watch: Watch | None = None
        self._prefix = ""

    def __call__(self, name: str, x: Any, /, mask: Any = None, **keywords: Any) -> Any:
        """Applies a child, with its parameters and state and a fresh key, and returns its output.

        Of the keywords that `forward` got through `**keywords`, the child gets those it takes.
        """
        layer, params = self._child(name), self.params[name]
        given = {"mask": mask, "state": self.state.get(name)}
        given |= self._taken(layer, keywords) if keywords else {}
        if self.training:
            # The inherited `apply_train` ignores its key, and a fresh one takes time to trace.
            key = self._key if type(layer).apply_train is Layer.apply_train else self.key(name)
            y, state = layer.apply_train(params, x, key=key, **given)
            if state:
                self.state[name] = state
            return y
        if self.carry is not None and (name in self.carry or _carries_for_children(layer)):
            return self._with_carry(self.carry, name, x, given)
        path, watch = self._prefix + name, self._watch
        inside = watching(layer, watch, f"{path}/") if watch else contextlib.nullcontext()
        with _inside(name), inside:
            y = layer.apply(params, x, **given)
        if watch:
            watch(path, lambda: y, (x, mask))
        return y

    def chain(self, names: Iterable[str], x: Any, /, mask: Any = None, **keywords: Any) -> Any:
        """Applies these children in turn, each with the mask that the one before left.

        Neighbouring dense layers and activations are fused, and so is a convolution with the batch
        norm and the activation after it.
        """
        return self._chain(names, x, mask, keywords)

    def key(self, name: str | None = None) -> Any:
        """A fresh PRNG key, or None at inference. With a name, it is that child's next key."""
        if self._key is None:
            return None
        before = self._drawn[name]
        self._drawn[name] += 1
        if name is None:  # counted from the top, where no child's number reaches
            return jax.random.fold_in(self._key, 2**31 - 1 - before)
        place = list(self.children).index(name)
        return jax.random.fold_in(self._key, place + before * len(self.children))

    def offer(self, name: str, value: Callable[[], Any]) -> None:
        """Gives an inner value a path for `capture`. `value()` is called only if it is captured."""
        if self._watch:
            self._watch(self._prefix + name, value, None)

    def _with_carry(self, carry: dict[str, Any], name: str, x: Any, given: dict[str, Any]) -> Any:
        layer: Any = self.children[name]
        if name in self._carried:
            raise ValueError(
                f"{self._layer!r}: it calls {name} twice, and there is only one carry for it. "
                "Pass whole sequences to apply, or generate with cache=False."
            )
        if not _carries_for_children(layer):
            del given["state"]
        with _inside(name):
            y, new = layer.run(self.params[name], x, carry=carry.get(name, {}), **given)
        if name in carry:
            carry[name] = new
            self._carried.add(name)
        return y

    def _child(self, name: str) -> Layer:
        if name not in self.children:
            raise ValueError(
                f"{self._layer!r}: expected the name of a child, one of {list(self.children)}, "
                f"got {name!r}"
            )
        return self.children[name]

    def _taken(self, layer: Layer, keywords: dict[str, Any]) -> dict[str, Any]:
        spare = [k for k, value in keywords.items() if value is None or k in self._passing]
        taken = {k: value for k, value in keywords.items() if k not in spare or _takes(layer, k)}
        check_keywords(layer, taken)
        return taken

    def _with_mask(self, name: str, x: Any, mask: Any, keywords: Any) -> tuple[Any, Any]:
        layer, y = self._child(name), self(name, x, mask, **keywords)
        guessed = isinstance(layer, Composite) and layer._guesses_mask
        if guessed and hasattr(y, "shape") and y.shape[:-1] == getattr(mask, "shape", None):
            return y, mask
        return y, layer.output_mask(mask)

    def _chain(
        self, names: Iterable[str], x: Any, mask: Any, keywords: Any,
        residual: Any = None, add: Callable[[Any, Any], Any] | None = None,
    ) -> Any:  # fmt: skip
        """`chain`, and then `add(y, residual)`, unless the last product can add that itself."""
        rest = list(names)
        while rest:
            count, steps = self._followers(rest, x) if mask is None else (0, [])
            if steps:
                x, rest = self._fused(rest[0], x, steps), rest[count + 1 :]
                continue
            count, steps = self._fusible(rest, masked=mask is not None)
            together, rest = rest[: count or 1], rest[count or 1 :]
            sizes = steps and widths(steps, x)
            if not (sizes and _has_type(mask, bool, x.shape[:-1])):
                for name in together:
                    x, mask = self._with_mask(name, x, mask, keywords)
            elif add and not rest and _has_type(residual, "float32", (*x.shape[:-1], sizes[-1])):
                return run_steps(x, steps, mask, residual)
            else:
                x = run_steps(x, steps, mask)
        return add(x, residual) if add else x

    def _followers(self, names: list[str], x: Any) -> tuple[int, list[Step]]:
        """How many of the children after the first that one can apply itself; and their steps.

        Such a layer has `_can_fuse` and `_apply_with`. A user's subclass may have changed `apply`.
        """
        layer: Any = self._child(names[0])
        is_ours = hasattr(layer, "_can_fuse") and type(layer).__module__.startswith("jaxnets.")
        count, found = 0, list[Step]()
        for steps in map(self._steps, names[1:] if is_ours else ()):
            if steps is None or not is_float32(x, steps):
                break
            if not layer._can_fuse(found + steps, self.training):
                break
            count, found = count + 1, found + steps
        return count, found

    def _fused(self, name: str, x: Any, steps: list[Step]) -> Any:
        layer: Any = self._child(name)
        with _inside(name):
            y, state = layer._apply_with(steps, self.params[name], x, None, self.state.get(name))
        self.state |= {name: state} if state else {}
        return y

    def _fusible(self, names: list[str], masked: bool) -> tuple[int, list[Step]]:
        """How many of these children, from the first, can run as one; and their steps.

        Under a mask, a run starts with a product, which skips the padding. In training, fusing
        saves only the passes that would zero that.
        """
        first = self._child(names[0])
        may_be_dense = isinstance(first, Composite) or hasattr(first, "inputs")
        each = map(self._steps, names if (may_be_dense if masked else not self.training) else ())
        found = list(itertools.takewhile(lambda steps: steps is not None, each))
        return len(found), [step for steps in found for step in steps or ()]

    def _steps(self, name: str) -> list[Step] | None:
        """None for a child that has to run by itself."""
        layer = self._child(name)
        if self._watch or (self.training and layer._has_training_mode):
            return None
        with _inside(name):
            return steps_of(layer, self.params[name], self.state.get(name))


@contextlib.contextmanager
def _inside(name: str) -> Iterator[None]:
    """Marks a child's operations and errors with its name, so that an export can blame it."""
    try:
        with jax.named_scope(name):
            yield
    except Exception as error:
        vars(error)["_layer_path"] = name, *path_of(error)
        raise


def path_of(error: Exception) -> tuple[str, ...]:
    """The names of the children, one inside another, that it came out of."""
    return vars(error).get("_layer_path", ())


def _has_type(array: Any, dtype: Any, shape: tuple[int, ...]) -> bool:
    """True for None too."""
    return array is None or (getattr(array, "shape", None) == shape and array.dtype == dtype)


def _carries_for_children(layer: Layer) -> bool:
    """A recurrent layer has a `run` and an `init_carry` of its own."""
    return isinstance(layer, Composite) and not layer._overrides("run")


def _takes(layer: Layer, keyword: str) -> bool:
    return not layer._keywords.isdisjoint((keyword, ANY_KEYWORD))


def check_keywords(layer: Layer, keywords: Iterable[str]) -> None:
    if unknown := [keyword for keyword in keywords if not _takes(layer, keyword)]:
        known = ", ".join(["mask", "state", *sorted(k for k in layer._keywords if k[0] != "_")])
        raise TypeError(f"{layer!r}: expected keywords among {known}, got {', '.join(unknown)}")


@dataclasses.dataclass(frozen=True, eq=False)
class Composite(Layer):
    """A layer made of others. Write `forward`, which serves both `apply` and `apply_train`.

    >>> import dataclasses, jax.numpy as jnp, jaxnets as jn
    >>> @dataclasses.dataclass(frozen=True)
    ... class Siamese(Composite):
    ...     tower: Layer
    ...     def forward(self, run, x, mask):
    ...         return ((run("tower", x[0]) - run("tower", x[1])) ** 2).sum(-1)
    >>> model, x = Siamese(jn.MLP([3, 8, 2])), jnp.ones((5, 3))
    >>> model.apply(model.init(jax.random.key(0)), (x, x)).shape
    (5,)

    For arrays of its own, extend `init` or `init_state`: `super().init(key) | {"gate": ...}`.
    """

    # (name, layer) for each child that `jn.replace` put in place of one that no field holds.
    _replaced: tuple[Any, ...] = dataclasses.field(default=(), init=False, metadata=OPTIONAL)

    def children(self) -> dict[str, Layer]:
        """The child layers by name, in order; by default, the fields that hold layers.

        A field `blocks` that holds a tuple of layers gives `blocks_0`, `blocks_1` and so on.
        """
        return {name: layer for name, (layer, _, _) in self._held().items()}

    @open_ended
    def forward(self, run: Run, x: Any, mask: Any, **keywords: Any) -> Any:
        """The output, shaped as the class says; by default, the children's in turn.

        `run(name, x, mask)` applies a child. Further parameters are keywords that `apply` takes.
        """
        return run.chain(run.children, x, mask, **keywords)

    def init(self, key: Array) -> Params:
        children = enumerate(self._children.items())
        return {name: layer.init(jax.random.fold_in(key, i)) for i, (name, layer) in children}

    def init_state(self) -> State:
        states = {name: layer.init_state() for name, layer in self._children.items()}
        return {name: state for name, state in states.items() if state}

    def apply(
        self,
        params: Params,
        x: Any,
        *,
        mask: Array | None = None,
        state: State | None = None,
        **extra: Any,
    ) -> Any:
        run = self._begin(params, state, None)
        handed = _HANDOVER.get()
        if handed is None or handed.layer is not self:
            note_inference(self)
            return self._run_forward(run, x, mask, extra)
        if handed.training:  # the copy shares its state and its count of keys
            run = copy.copy(handed.training)
            run.params = params
        run._watch, run._prefix, run.carry = handed.watch, handed.prefix, handed.carry
        with setting(_HANDOVER, None):
            return self._run_forward(run, x, mask, extra)

    def apply_train(
        self,
        params: Params,
        x: Any,
        *,
        key: Array,
        mask: Array | None = None,
        state: State | None = None,
        **extra: Any,
    ) -> tuple[Any, State]:
        run = self._begin(params, state, check_key(self, key))
        if self._overrides("apply") and not self._overrides("apply_train"):
            # What predicts must be what trains. Its call of `super().apply` gets this run.
            with setting(_HANDOVER, _Handover(self, training=run)), noting_inference(self):
                return self.apply(params, x, mask=mask, state=state, **extra), run.state
        return self._run_forward(run, x, mask, extra), run.state

    def init_carry(self, batch_shape: tuple[int, ...], length: int, dtype: Any = "float32") -> Any:
        """What `run` starts from: a nested dict of arrays that begin with `batch_shape`.

        It has each causal attention's cache of keys and values, in `dtype` and with room for
        `length` steps; each recurrent layer's carry; and each layer of positions' count of steps.
        """
        carry: dict[str, Any] = {}
        for name, layer in self._children.items():
            child: Any = layer
            if layer._mixes_steps:
                raise ValueError(
                    f"{layer!r}: it reads several steps and has no carry to remember them. "
                    "Pass whole sequences to apply, or generate with cache=False."
                )
            if _carries_for_children(layer):
                carry[name] = child.init_carry(batch_shape, length, dtype)
            elif hasattr(layer, "run") and hasattr(layer, "init_carry"):
                carry[name] = child.init_carry(batch_shape)
        return {name: own for name, own in carry.items() if jax.tree.leaves(own)}

    def run(
        self,
        params: Params,
        x: Any,
        *,
        carry: Any,
        mask: Array | None = None,
        state: State | None = None,
        **keywords: Any,
    ) -> tuple[Any, Any]:
        """`apply` for the next steps of a sequence, `(..., time, ...)`, and the new carry.

        The outputs are those that `apply` gives for these steps in the whole sequence. `carry` is
        from `init_carry` or the last call, and its shapes never change.
        """
        if not IN_CARRIED_PASS.get():
            expected: Any = jax.tree.structure(jax.eval_shape(lambda: self.init_carry((), 1)))
            if jax.tree.structure(carry) != expected:
                raise ValueError(
                    f"{self!r}: expected its own carry, got a {type(carry).__name__} of other "
                    "entries. Pass init_carry(batch_shape, length), or what the last call returned."
                )
        new = dict(carry)
        with setting(_HANDOVER, _Handover(self, carry=new)), setting(IN_CARRIED_PASS, True):
            return self.apply(params, x, mask=mask, state=state, **keywords), new

    def output_mask(self, mask: Array | None) -> Array | None:
        """The mask after each child in turn. Write your own if `forward` changes it otherwise.

        Without one, a container keeps the input's mask for an output of the same leading shape.
        """
        if self._guesses_mask and not hasattr(mask, "shape"):
            return None
        for layer in self._children.values():
            mask = layer.output_mask(mask)
        return mask

    def _run_forward(self, run: Run, x: Any, mask: Any, keywords: dict[str, Any]) -> Any:
        if keywords:
            check_keywords(self, keywords)
            run._passing = keywords.keys() - keywords_of(type(self).forward, 4)
        with noting_inference(None):  # what `forward` runs at inference, it means to
            return self.forward(run, x, mask, **keywords)

    def _begin(self, params: Params, state: State | None, key: Array | None) -> Run:
        names = self._children.keys()
        given = params.keys() if isinstance(params, Mapping) else None
        if given is None or not (
            given == names or (given > names and self._may_hold(given - names))
        ):
            got = type(params).__name__ if given is None else list(given)
            raise ValueError(
                f"{self!r}: expected params with keys {list(names)}, got {got}. "
                "Pass model.init(key), or the params that training or loading returned."
            )
        return Run(self, params, state, key)

    def _may_hold(self, names: set[str]) -> bool:
        """Whether its params may have these entries, which are no child's."""
        return self._overrides("init")

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Composite, method)

    def _held(self) -> dict[str, tuple[Layer, str, int | None]]:
        """Each layer that a field holds, with that field, and its place if it is a tuple."""
        held: dict[str, tuple[Layer, str, int | None]] = {}
        for name in (field.name for field in dataclasses.fields(self)):
            value = getattr(self, name)
            if isinstance(value, Layer):
                held[name] = value, name, None
            elif isinstance(value, tuple | list):
                layers = ((i, item) for i, item in enumerate(value) if isinstance(item, Layer))
                held |= {f"{name}_{i}": (layer, name, i) for i, layer in layers}
        return held

    def _with_child(self, name: str, layer: Layer) -> Self:
        """A copy with `layer` in place of this child."""
        if self._overrides("children"):
            own, wanted = self.children(), dict(self._replaced) | {name: layer}
            return self._with(
                _replaced=tuple(p for p in sorted(wanted.items()) if p[1] != own[p[0]])
            )
        _, field, place = self._held()[name]
        old = getattr(self, field)
        return self._with(
            **{field: layer if place is None else (*old[:place], layer, *old[place + 1 :])}
        )

    def _with(self, **fields: Any) -> Self:
        """Unlike `dataclasses.replace`, this takes a class with its own `__init__`."""
        changed = copy.copy(self)
        for name, value in fields.items():
            object.__setattr__(changed, name, value)
        return changed

    @functools.cached_property
    def _children(self) -> dict[str, Layer]:
        children = dict(self.children()) | dict(self._replaced)
        for name, layer in children.items():
            if not (isinstance(name, str) and "/" not in name and isinstance(layer, Layer)):
                raise TypeError(
                    f"{type(self).__name__}: expected children() to give layers under names "
                    f"without '/', got {name!r}: {layer!r}"
                )
        return children

    def __getstate__(self) -> Any:
        """A copy may be given other settings, so it finds its children afresh."""
        vars(self).pop("_children", None)
        return super().__getstate__()

    @property
    def _keywords(self) -> frozenset[str]:
        named = keywords_of(type(self).forward, 4)
        inner = [child._keywords for child in self._children.values() if ANY_KEYWORD in named]
        return ((named | super()._keywords) - {ANY_KEYWORD}).union(*inner)

    @property
    def _has_training_mode(self) -> bool:
        inner = (child._has_training_mode for child in self._children.values())
        return self._overrides("apply_train") or any(inner)

    @property
    def _is_built_in(self) -> bool:
        """Whether its `forward` is one of ours, whose use of the children is known."""
        return type(self).forward.__module__.startswith("jaxnets.")

    @property
    def _shares_input_type(self) -> bool:
        """Whether it is known to take only the kind of input that its first child takes."""
        return self._is_built_in

    @property
    def _guesses_mask(self) -> bool:
        """Whether `output_mask` rests on a user's `forward` running each child once, in order."""
        if not type(self).output_mask.__module__.startswith("jaxnets."):
            return False
        inner = (c._guesses_mask for c in self._children.values() if isinstance(c, Composite))
        return not self._is_built_in or any(inner)

    def _steps_in_turn(self, params: Params, state: State | None) -> list[Step] | None:
        run = self._begin(params, state, None)
        steps = [run._steps(name) for name in run.children]
        return None if None in steps else [step for own in steps for step in own or ()]

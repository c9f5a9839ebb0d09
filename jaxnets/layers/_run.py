"""One pass through a composite: its children's keys, state and carry, and their fusion."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxnets.layers._base import (
    ANY_KEYWORD,
    Layer,
    Params,
    State,
    setting,
)
from jaxnets_kernels._dense_stack import Step, is_float32, run_steps, widths

# (path, a function that gives the value there, the layer's input and mask if it is an output)
Watch = Callable[[str, Callable[[], Any], tuple[Any, Any] | None], None]


def steps_of(layer: Layer, params: Params, state: State | None) -> list[Step] | None:
    """`apply` as the steps of a dense stack, where the layer's class has `_steps` to say so.

    An inherited `_steps` does not count, since a subclass may have changed `apply`.
    """
    own = vars(type(layer)).get("_steps")
    return own(layer, params, state) if own else None


class Handover(NamedTuple):
    """What `Composite.apply` must know beyond its arguments, which a subclass may have wrapped."""

    layer: Layer
    watch: Watch | None = None
    prefix: str = ""  # of its children's paths
    training: "Run | None" = None
    carry: dict[str, Any] | None = None  # the pass updates it


HANDOVER: ContextVar[Handover | None] = ContextVar("handover", default=None)


def watching(layer: Layer, watch: Watch, prefix: str = "") -> Any:
    """In this context, `layer.apply` shows `watch` what each layer inside it gives."""
    return setting(HANDOVER, Handover(layer, watch, prefix))


class Run:
    """One pass through a composite, as its `forward` gets it.

    Attributes:
        children: The child layers, by name.
        params: The composite's parameters: each child's under its name, and its own.
        state: Its state, likewise. In training, what this holds at the end is the new state.
        training: Whether this is `apply_train`.
        carry: In `Composite.run` its carry, likewise, which `forward` may update; otherwise None.
    """

    def __init__(self, _layer: Any, params: Params, state: Any, key: Array | None) -> None:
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
        if self.carry is not None and (name in self.carry or carries_for_children(layer)):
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
        if not carries_for_children(layer):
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
        if (
            layer._guesses_mask
            and hasattr(y, "shape")
            and y.shape[:-1] == getattr(mask, "shape", None)
        ):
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
        may_be_dense = first._is_composite or hasattr(first, "inputs")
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


def carries_for_children(layer: Any) -> bool:
    """A recurrent layer has a `run` and an `init_carry` of its own."""
    return layer._is_composite and not layer._overrides("run")


def _takes(layer: Layer, keyword: str) -> bool:
    return not layer._keywords.isdisjoint((keyword, ANY_KEYWORD))


def check_keywords(layer: Layer, keywords: Iterable[str]) -> None:
    if unknown := [keyword for keyword in keywords if not _takes(layer, keyword)]:
        known = ", ".join(["mask", "state", *sorted(k for k in layer._keywords if k[0] != "_")])
        raise TypeError(f"{layer!r}: expected keywords among {known}, got {', '.join(unknown)}")

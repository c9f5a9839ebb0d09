"""One pass through a composite: its children's keys, state and carry, and their fusion.

Two kinds of neighbouring children are fused. A *dense stack* is a run of dense layers, scalings and
activations, each of which describes itself as `Step`s through a `_steps` method. An *epilogue* is a
list of such steps that a convolution or a training batch norm applies to its own output, through
its `_can_fuse` and `_apply_with` methods.
"""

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
    FrozenState,
    Layer,
    Params,
    State,
    setting,
)
from jaxnets_kernels.ops.dense_stack import Step, is_float32, run_steps, widths

# A callback that observes a pass. It gets a path, a function that returns the value at that path,
# and the layer's (input, mask), or None for an inner value from `Run.offer`.
Watch = Callable[[str, Callable[[], Any], tuple[Any, Any] | None], None]


def steps_of(layer: Layer, params: Params, state: State | None) -> list[Step] | None:
    """Returns the layer's `apply` as dense-stack steps, or None if it cannot be fused.

    The layer's own class must define `_steps`. An inherited one does not count, since a subclass
    may have changed `apply`.
    """
    own = vars(type(layer)).get("_steps")
    return own(layer, params, state) if own else None


class PassContext(NamedTuple):
    """What `Composite.apply` needs to know about the current pass, beyond its arguments.

    It travels in a context variable, so that it gets through a subclass's override of `apply`.
    """

    layer: Layer
    watch: Watch | None = None
    prefix: str = ""  # what the paths of the layer's children begin with
    training: "Run | None" = None
    carry: dict[str, Any] | None = None  # the pass updates it


PASS_CONTEXT: ContextVar[PassContext | None] = ContextVar("handover", default=None)


def watching(layer: Layer, watch: Watch, prefix: str = "") -> Any:
    """Returns a context in which `layer.apply` reports every inner layer's output to `watch`."""
    return setting(PASS_CONTEXT, PassContext(layer, watch, prefix))


class Run:
    """A `Run` is one pass through a composite, which `forward` calls to apply the children.

    - `children` has the child layers, by name.
    - `params` has each child's parameters under its name, and the composite's own.
    - `state` is laid out like `params`. In training, what it holds at the end is the new state.
    - `training` is True in `apply_train`.
    - `carry` is None except in `Composite.run`. There it is laid out like `params`, and `forward`
      may update it.
    """

    def __init__(self, _layer: Any, params: Params, state: Any, key: Array | None) -> None:
        self.children, self.params, self.state = _layer._children, params, dict(state or {})
        self.training = key is not None
        self.carry: dict[str, Any] | None = None
        self._advanced: set[str] = set()  # the children whose carry this pass has updated
        self._layer, self._key = _layer, key
        self._key_counts = collections.Counter[str | None]()
        # The keywords that `forward` got through `**`. Children that do not take one never see it.
        self._forwarded_keywords: Iterable[str] = ()
        self._watch: Watch | None = None
        self._prefix = ""

    def __call__(self, name: str, x: Any, /, mask: Any = None, **keywords: Any) -> Any:
        """Applies a child, with its parameters and state and a fresh key, and returns its output.

        Of the keywords that `forward` got through `**keywords`, the child gets those it takes.
        """
        layer, params = self._child(name), self.params[name]
        given = {"mask": mask, "state": self.state.get(name)}
        given |= self._keywords_for(layer, keywords) if keywords else {}
        if self._trains(name):
            # The inherited `apply_train` ignores its key, and a fresh one takes time to trace.
            key = self._key if type(layer).apply_train is Layer.apply_train else self.key(name)
            y, state = layer.apply_train(params, x, key=key, **given)
            if state:
                self.state[name] = state
            return y
        if self.carry is not None and (name in self.carry or carries_for_children(layer)):
            return self._call_with_carry(self.carry, name, x, given)
        path, watch = self._prefix + name, self._watch
        inside = watching(layer, watch, f"{path}/") if watch else contextlib.nullcontext()
        with _child_scope(name), inside:
            y = layer.apply(params, x, **given)
        if watch:
            watch(path, lambda: y, (x, mask))
        return y

    def chain(self, names: Iterable[str], x: Any, /, mask: Any = None, **keywords: Any) -> Any:
        """Applies these children in turn, each with the output and the mask of the one before.

        Neighbouring dense layers and activations are fused, and so is a convolution with the batch
        norm and the activation after it.
        """
        return self._chain(names, x, mask, keywords)

    def key(self, name: str | None = None) -> Any:
        """Returns a fresh PRNG key, or None at inference. A name gives that child's next key."""
        if self._key is None:
            return None
        before = self._key_counts[name]
        self._key_counts[name] += 1
        if name is None:  # count down from the largest int32, clear of the children's numbers
            return jax.random.fold_in(self._key, 2**31 - 1 - before)
        place = list(self.children).index(name)
        return jax.random.fold_in(self._key, place + before * len(self.children))

    def offer(self, name: str, value: Callable[[], Any]) -> None:
        """Gives an inner value a path for `capture`. `value()` is called only if it is captured."""
        if self._watch:
            self._watch(self._prefix + name, value, None)

    def _call_with_carry(
        self, carry: dict[str, Any], name: str, x: Any, given: dict[str, Any]
    ) -> Any:
        layer: Any = self.children[name]
        if name in self._advanced:
            raise ValueError(
                f"{self._layer!r}: it calls {name} twice, and there is only one carry for it. "
                "Pass whole sequences to apply, or generate with cache=False."
            )
        if not carries_for_children(layer):
            del given["state"]
        with _child_scope(name):
            y, new = layer.run(self.params[name], x, carry=carry.get(name, {}), **given)
        if name in carry:
            carry[name] = new
            self._advanced.add(name)
        return y

    def _trains(self, name: str) -> bool:
        """Whether a child runs as in training. One with frozen state of its own does not."""
        state = self.state.get(name)
        is_frozen = isinstance(state, FrozenState) and own_state(self._child(name), state)
        return self.training and not is_frozen

    def _child(self, name: str) -> Layer:
        if name not in self.children:
            raise ValueError(
                f"{self._layer!r}: expected the name of a child, one of {list(self.children)}, "
                f"got {name!r}"
            )
        return self.children[name]

    def _keywords_for(self, layer: Layer, keywords: dict[str, Any]) -> dict[str, Any]:
        """Drops the keywords that `layer` does not take, if they are None or came through `**`.

        Any other keyword that it does not take is an error.
        """
        droppable = [
            k for k, value in keywords.items() if value is None or k in self._forwarded_keywords
        ]
        taken = {
            k: value for k, value in keywords.items() if k not in droppable or _takes(layer, k)
        }
        check_keywords(layer, taken)
        return taken

    def _call_with_mask(self, name: str, x: Any, mask: Any, keywords: Any) -> tuple[Any, Any]:
        """Applies a child, and returns its output and the output's mask."""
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
        """Runs `chain`, and with `add` returns `add(y, residual)`.

        Where the chain ends in a dense stack, that stack adds the residual itself.
        """
        rest = list(names)
        while rest:
            count, steps = self._find_epilogue(rest, x) if mask is None else (0, [])
            if steps:
                x, rest = self._call_with_epilogue(rest[0], x, steps), rest[count + 1 :]
                continue
            count, steps = self._find_dense_stack(rest, masked=mask is not None)
            count = max(count, 1)
            group, rest = rest[:count], rest[count:]
            sizes = steps and widths(steps, x)
            if not (sizes and _is_none_or_matches(mask, bool, x.shape[:-1])):
                for name in group:
                    x, mask = self._call_with_mask(name, x, mask, keywords)
            elif (
                add
                and not rest
                and _is_none_or_matches(residual, "float32", (*x.shape[:-1], sizes[-1]))
            ):
                return run_steps(x, steps, mask, residual)
            else:
                x = run_steps(x, steps, mask)
        return add(x, residual) if add else x

    def _find_epilogue(self, names: list[str], x: Any) -> tuple[int, list[Step]]:
        """Returns how many later children the first can apply as its epilogue, and their steps.

        Only built-in layers take an epilogue, because a user's subclass may have changed `apply`.
        """
        layer: Any = self._child(names[0])
        is_ours = hasattr(layer, "_can_fuse") and type(layer).__module__.startswith("jaxnets.")
        count, found = 0, list[Step]()
        for steps in map(self._steps, names[1:] if is_ours else ()):
            if steps is None or not is_float32(x, steps):
                break
            if not layer._can_fuse(found + steps, self._trains(names[0])):
                break
            count, found = count + 1, found + steps
        return count, found

    def _call_with_epilogue(self, name: str, x: Any, steps: list[Step]) -> Any:
        layer: Any = self._child(name)
        with _child_scope(name):
            y, state = layer._apply_with(steps, self.params[name], x, None, self.state.get(name))
        self.state |= {name: state} if state else {}
        return y

    def _find_dense_stack(self, names: list[str], masked: bool) -> tuple[int, list[Step]]:
        """Returns how many of these children, from the first, form a dense stack, and their steps.

        Under a mask, a stack must start with a matrix product, which skips the padding. In
        training, fusing saves only the passes that zero the padding, so it is done only under a
        mask.
        """
        first = self._child(names[0])
        may_be_dense = first._is_composite or hasattr(first, "inputs")
        is_worthwhile = may_be_dense if masked else not self.training
        if not is_worthwhile:
            return 0, []
        found = list(itertools.takewhile(lambda steps: steps is not None, map(self._steps, names)))
        return len(found), [step for steps in found for step in steps or ()]

    def _steps(self, name: str) -> list[Step] | None:
        """Returns a child's dense-stack steps, or None if it has to run by itself."""
        layer = self._child(name)
        if self._watch or (self.training and layer._has_training_mode):
            return None
        with _child_scope(name):
            return steps_of(layer, self.params[name], self.state.get(name))


@contextlib.contextmanager
def _child_scope(name: str) -> Iterator[None]:
    """Tags a child's operations and errors with its name, so that an export can report it."""
    try:
        with jax.named_scope(name):
            yield
    except Exception as error:
        vars(error)["_layer_path"] = name, *path_of(error)
        raise


def path_of(error: Exception) -> tuple[str, ...]:
    """Returns the names of the nested children in which `error` was raised, outermost first."""
    return vars(error).get("_layer_path", ())


def _is_none_or_matches(array: Any, dtype: Any, shape: tuple[int, ...]) -> bool:
    """Whether `array` is None, or has this dtype and shape."""
    return array is None or (getattr(array, "shape", None) == shape and array.dtype == dtype)


def own_state(layer: Any, state: State) -> State:
    """Returns the entries of a layer's state that belong to none of its children."""
    children = layer._children if layer._is_composite else ()
    return {name: entry for name, entry in state.items() if name not in children}


def carries_for_children(layer: Any) -> bool:
    """Whether `layer` is a composite whose carry is a dict of its children's carries.

    `LSTM` and `GRU` are not: they have a `run` and an `init_carry` of their own.
    """
    return layer._is_composite and not layer._overrides("run")


def _takes(layer: Layer, keyword: str) -> bool:
    return not layer._keywords.isdisjoint((keyword, ANY_KEYWORD))


def check_keywords(layer: Layer, keywords: Iterable[str]) -> None:
    if unknown := [keyword for keyword in keywords if not _takes(layer, keyword)]:
        known = ", ".join(["mask", "state", *sorted(k for k in layer._keywords if k[0] != "_")])
        raise TypeError(f"{layer!r}: expected keywords among {known}, got {', '.join(unknown)}")

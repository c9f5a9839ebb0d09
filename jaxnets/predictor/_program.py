"""The prepared program that `Predictor`, `batched`, `Classifier`, `Encoder` and `Generator` run."""

import collections
import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxnets._devices import Shardings, check_not_forked, without_mesh
from jaxnets._lazy import without_collecting
from jaxnets._trees import types_of
from jaxnets.layers._pass import one_program
from jaxnets.predictor import _cache
from jaxnets_kernels import PackedStack, Traced, Weights, is_for_our_kernels, with_precision

MOST_PROGRAMS = 48  # each takes from half a megabyte to a few
T = TypeVar("T")


class LRUCache(Generic[T]):
    """The `most` values that were used last, and any that are pinned. Threads may share it."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.RLock()
        self._values = collections.OrderedDict[Hashable, T]()
        self._pinned = set[Hashable]()

    def __len__(self) -> int:
        return len(self._values)

    def get(self, key: Hashable, make: Callable[[], T], pin: bool = False) -> T:
        """Returns the value for `key`. If there is none, one thread calls `make`."""
        if not pin:
            try:
                self._values.move_to_end(key)
                return self._values[key]
            except KeyError:
                pass
        with self._lock:
            value = self._values[key] = self._values[key] if key in self._values else make()
            if pin:
                self._pinned.add(key)
            unpinned = [own for own in list(self._values) if own not in self._pinned]
            for old in unpinned[: -self._most]:
                del self._values[old]
            return value


class Compiled(NamedTuple):
    """A program for one shape of arguments. Call it with such arguments, without the weights."""

    executable: jax.stages.Compiled
    arrays: list[Any]
    results: list[Any]  # as in `Staged`, so that other programs share the arrays

    def __call__(self, *arguments: Any) -> Any:
        return self.executable(self.arrays, arguments[:-1], arguments[-1])

    def bytes_needed(self) -> int:
        """The compiler's count of a device's memory for one call, apart from its arguments."""
        memory = self.executable.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0


class Program:
    """Runs `function(weights, *arguments)`, where each is a pytree, and owns all that it needs.

    What depends only on the weights is computed once, for all shapes of the arguments. Each shape
    is compiled on first use, and the last `MOST_PROGRAMS` are kept.

    Args:
        function: A pure function.
        weights: Its first argument.
        precision: That of its matrix products and convolutions.
        is_built_in: Whether it has no code of a user's, and so cannot close over their data.
        donates: Whether it may overwrite its last argument.
        around: Is compiled as `around(prepared function, *arguments)`. A loop over the function
            goes here, since nothing is computed ahead for the inside of a loop.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        weights: Weights,
        precision: str,
        *,
        is_built_in: bool = False,
        donates: bool = False,
        around: Callable[..., Any] = operator.call,
    ) -> None:
        self._function = lambda *given: with_precision(precision, lambda: function(*given))
        # The rewrite reads the default precision too, to tell "float32" from "highest".
        self._weights, self._default = weights, None if precision == "bfloat16" else precision
        self._is_built_in, self._donated, self._around = is_built_in, (2,) * donates, around
        self._compiled = LRUCache[Compiled](MOST_PROGRAMS)

    def __call__(self, shardings: Shardings, *arguments: Any) -> Any:
        return self.compiled(shardings, *arguments)(*arguments)

    def compiled(self, shardings: Shardings, *arguments: Any, pin: bool = False) -> Compiled:
        """Returns the program for arguments like these, which may be `jax.ShapeDtypeStruct`s.

        The last argument and the results are split by rows, and the rest is on every device. A
        program that is asked for with `pin` is kept for good.
        """
        check_not_forked()
        leaves, tree = jax.tree.flatten(arguments)
        types = tuple([(a.shape, a.dtype, getattr(a, "weak_type", False)) for a in leaves])
        key = tree, types, shardings, jax.enable_x64.value
        return self._compiled.get(key, lambda: self._compile(shardings, arguments), pin)

    def trace(self, *arguments: Any) -> Traced:
        with one_program(unrolls=is_for_our_kernels() and not self._weights.may_be_split):
            return self._weights.trace(self._function, *types_of(arguments))

    def as_stack(self, *arguments: Any) -> PackedStack | None:
        """Returns the whole function as one kernel's weights, if it is a small dense network."""
        with own_context(), jax.default_matmul_precision(self._default):
            return self.trace(*arguments).as_stack()

    def inline(self, *arguments: Any) -> Any:
        """Calls the function as part of a caller's `jit`, `grad` or `vmap`."""
        weights = self._weights.map(lambda a: jnp.asarray(a.read(), a.dtype))
        return self._function(weights, *arguments)

    def _compile(self, shardings: Shardings, arguments: Any) -> Compiled:
        with own_context():
            with without_collecting(leaves_garbage=True):
                program, ahead, may_be_kept = self._prepare(shardings, arguments)
                lowered = program.lower()
            if not may_be_kept:
                return Compiled(_cache.compile_anew(lowered), *ahead)
            devices = shardings.rows.device_set
            return Compiled(_cache.load_or_compile(program.jaxpr, lowered, devices), *ahead)

    def _prepare(self, shardings: Shardings, arguments: Any) -> tuple[Any, Any, bool]:
        """Returns the rewritten program, what it needs ahead, and whether it may go on disk."""
        whole, rows, types = shardings.replicated, shardings.rows, types_of(arguments)
        traced = self.trace(*types)
        with jax.default_matmul_precision(self._default):
            run, *ahead = traced.stage(whole)

        def prepared(arrays: Any, shared: Any, last: Any) -> Any:
            return self._around(functools.partial(run, arrays), *shared, last)

        placement: Any = {"in_shardings": (None, whole, rows), "out_shardings": rows}
        jitted = jax.jit(prepared, donate_argnums=self._donated, **placement)
        may_be_kept = self._is_built_in or not _cache.holds_arrays(traced.jaxpr)
        on_mesh = jax.tree.map(lambda a: a.update(sharding=rows), types[-1])  # ops look at its axes
        return jitted.trace(ahead[0], types[:-1], on_mesh), ahead, may_be_kept


@contextlib.contextmanager
def own_context() -> Iterator[None]:
    """Leaves the caller's trace, its `disable_jit`, and its mesh, which may have other devices."""
    with jax.core.eval_context(), jax.disable_jit(False), without_mesh():
        yield

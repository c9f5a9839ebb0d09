"""Times several ways of doing one job, in turns, after checking each one's answer."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

try:
    import torch
except ImportError:
    torch = None

ON_GPU = jax.default_backend() == "gpu"
HAS_TORCH = torch is not None and (not ON_GPU or torch.cuda.is_available())
TURN_SECONDS = 0.05
GPU_CACHE_BYTES = 256 << 20  # several times any card's L2


@dataclasses.dataclass
class Contestant:
    """`function` takes each of `inputs` in rotation; `wait` blocks until its result is ready."""

    function: Callable[..., Any]
    inputs: list[Sequence[Any]]
    wait: Callable[[Any], Any] = lambda result: result
    compile_seconds: float = 0.0

    def check(self, name: str, expected: Any) -> None:
        """Checks the results against `expected`, ignoring any extra results at the end."""
        results, expected = map(jax.tree.leaves, (self.function(*self.inputs[0]), expected))
        for actual, value in zip(results[: len(expected)], expected, strict=True):
            array = np.asarray(actual.detach().cpu() if hasattr(actual, "detach") else actual)
            # The peers' running sums need this loose tolerance. The tests of jaxnets are stricter.
            if not np.abs(array - value).max() <= 2e-3 * np.abs(value).max():
                raise AssertionError(f"{name} disagrees with float64")

    def turn(self) -> float:
        """Returns the median seconds per call. GPU calls run in bursts to hide launch latency."""
        burst, times = 20 if ON_GPU else 1, list[float]()
        inputs, end = itertools.cycle(self.inputs), time.perf_counter() + TURN_SECONDS
        while (start := time.perf_counter()) < end or (len(times) < 3 and sum(times) < 1):
            for _ in range(burst):
                result = self.function(*next(inputs))
            self.wait(result)
            times.append((time.perf_counter() - start) / burst)
            del result
        return statistics.median(times)


def _copies(arrays: Sequence[Any], put: Callable[[Any], Any]) -> list[Sequence[Any]]:
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))
    count = min(64, -(-GPU_CACHE_BYTES // size)) if ON_GPU else 1
    return [jax.tree.map(put, arrays) for _ in range(count)]


def in_jax(function: Callable[..., Any], *arrays: Any) -> Contestant:
    inputs, jitted = _copies(arrays, jax.numpy.array), jax.jit(function)
    start = time.perf_counter()
    jitted.lower(*inputs[0]).compile()
    return Contestant(jitted, inputs, jax.block_until_ready, time.perf_counter() - start)


def in_torch(function: Callable[..., Any], *arrays: Any, grad: bool = False) -> Contestant | None:
    def put(array: Any) -> Any:
        tensor = torch.tensor(array, device="cuda" if ON_GPU else "cpu")
        return tensor.requires_grad_(grad) if tensor.is_floating_point() else tensor.long()

    if not HAS_TORCH:
        return None
    return Contestant(
        function, _copies(arrays, put), lambda _: torch.cuda.synchronize() if ON_GPU else None
    )


def in_numpy(function: Callable[..., Any], *arrays: Any) -> Contestant | None:
    return None if ON_GPU else Contestant(function, [arrays])


def wait_until_idle() -> None:
    """Waits for the previous library's threads to stop spinning, which can take 0.1 s or more."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


def race(contestants: dict[str, Contestant | None], rounds: int) -> dict[str, float]:
    """Times the contestants in turns, and returns each one's median seconds per call."""
    present = {name: contestant for name, contestant in contestants.items() if contestant}
    times: dict[str, list[float]] = {name: [] for name in present}
    for _ in range(rounds):
        for name, contestant in present.items():
            if not ON_GPU:
                wait_until_idle()
            times[name].append(contestant.turn())
    return {name: statistics.median(turns) for name, turns in times.items()}


def normal(shape: Iterable[int], seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(tuple(shape), np.float32)

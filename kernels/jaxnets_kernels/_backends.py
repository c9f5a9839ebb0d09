"""The back ends, and how an op and its implementations describe themselves to the lowering."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

Rule = Callable[..., Any]

NAMES = ("cudnn", "xla", "native", "pallas")
# A layer passes this as `backend` for a reduction inside it. It acts like None, except that on a
# GPU the reduction is left to XLA, which fuses it with the operations around it.
INTERNAL = "internal"
CPU_ROOM = 1 << 24  # bytes, for one block of the work of an op in plain JAX
_H100_BYTES = 80 << 30


@dataclasses.dataclass(frozen=True)
class Backend:
    """A family of kernels for one platform.

    Both functions take the XLA client, which is None when a program is lowered for a platform that
    this process does not have.

    Attributes:
        name: As in `backend=`.
        platform: Where its kernels run.
        why_unavailable: Why none of them can run, such as a missing library; None if they can.
        is_default: Whether `backend=None` considers them.
    """

    name: str
    platform: str
    why_unavailable: Callable[[Any], str | None]
    is_default: Callable[[Any], bool]


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to compute an op. The two predicates take `(*operand types, **settings)`.

    Attributes:
        backend: The back end that it belongs to.
        run: A function like the op's reference.
        why_unsupported: Why it cannot compute this call; None if it can.
        is_faster: Whether it beats all that follow it in the op's list, the reference included.
    """

    backend: Backend
    run: Rule
    why_unsupported: Rule
    is_faster: Rule


class OpSpec(Protocol):
    """What dispatch and sharding need to know of an `Op`, which documents these fields."""

    name: str
    reference: Rule
    implementations: Sequence[Implementation]
    merge: Rule | None
    factors: Rule
    on_shard: Rule
    like: int | None
    in_blocks: Rule | None
    is_always_per_shard: bool

    def count_core_axes(self, settings: dict[str, Any]) -> int: ...


def never(*arguments: Any, **settings: Any) -> bool:
    """The `is_faster` or `is_default` of a kernel that runs only when it is asked for."""
    return False


def always(*arguments: Any, **settings: Any) -> bool:
    return True


def memory_of(device: Any) -> int:
    """Returns the bytes that JAX may use on an accelerator. If none says, an H100 is assumed."""
    return ((device and device.memory_stats()) or {}).get("bytes_limit", _H100_BYTES)


def check(backend: str | None, source: str = "backend") -> str | None:
    if backend not in (None, INTERNAL, *NAMES):
        raise ValueError(f"{source}: expected one of {', '.join(NAMES)}, got {backend!r}")
    return backend


def preferred() -> str | None:
    """Returns the back end named by `JAXNETS_BACKEND`, which takes every call that it supports."""
    return check(os.environ.get("JAXNETS_BACKEND") or None, "JAXNETS_BACKEND")

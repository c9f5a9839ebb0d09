"""The back ends, and what an op says about each of its implementations."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

Rule = Callable[..., Any]

NAMES = ("cudnn", "xla", "native", "pallas")
# A layer passes this as `backend` for a sum of its own. It is like None, except that a GPU leaves
# the sum to XLA, which fuses it with the operations around it.
INTERNAL = "internal"


@dataclasses.dataclass(frozen=True)
class Backend:
    """A family of kernels. Both functions take the XLA client, which is None for a foreign target.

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


def never(*arguments: Any, **settings: Any) -> bool:
    """For what runs only when it is asked for."""
    return False


def always(*arguments: Any, **settings: Any) -> bool:
    return True


def check(backend: str | None, source: str = "backend") -> str | None:
    if backend not in (None, INTERNAL, *NAMES):
        raise ValueError(f"{source}: expected one of {', '.join(NAMES)}, got {backend!r}")
    return backend


def preferred() -> str | None:
    """The back end that the environment names, for every call that it supports."""
    return check(os.environ.get("JAXNETS_BACKEND") or None, "JAXNETS_BACKEND")

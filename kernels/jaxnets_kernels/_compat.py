"""The uses of JAX's private API, apart from Pallas's. None is looked up before it is needed."""

from typing import Any


def has_jax_started() -> bool:
    """Whether JAX has made its back ends, and with them its threads."""
    from jax._src.xla_bridge import backends_are_initialized

    return backends_are_initialized()


def tiling_of(x: Any) -> Any:
    """Returns XLA's description of how an array is divided among devices."""
    return x.sharding._to_xla_hlo_sharding(x.ndim)

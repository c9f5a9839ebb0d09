"""Our layers as Flax NNX modules, and NNX modules as our layers. See docs/interop.md."""

from jaxnets.interop._flax.convert import from_flax, to_flax

__all__ = ["from_flax", "to_flax"]

"""Augmentation as a layer: it gets its key from the trainer, so a resumed run sees the same."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates

import jaxnets as jn


@jn.register
@dataclasses.dataclass(frozen=True)
class Distortion(jn.Layer):
    """In training, redraws each of `(batch, height, width, 1)` as if by another hand.

    Each setting is the most that an image gets, in either direction.

    Args:
        shift: In pixels.
        stretch: Of each axis, as a share of its length.
        slant: Of each axis, in radians; together they turn and shear.
        weight: The share of a pixel by which strokes grow on each side. They shrink by half that.
    """

    shift: float = 1.5
    stretch: float = 0.12
    slant: float = 0.18
    weight: float = 0.5

    def init(self, key: jax.Array) -> dict[str, Any]:
        return {}

    def apply(self, params: Any, x: Any, *, mask: Any = None, state: Any = None) -> jax.Array:
        return x

    def apply_train(
        self, params: Any, x: Any, *, key: jax.Array, mask: Any = None, state: Any = None
    ) -> tuple[jax.Array, Any]:
        return jax.vmap(self._redraw)(x, jax.random.uniform(key, (len(x), 7), minval=-1)), {}

    def _redraw(self, image: jax.Array, dice: jax.Array) -> jax.Array:
        widest = jn.MaxPool2D(3, stride=1, padding="same")
        bolder, finer = widest.apply({}, image), -widest.apply({}, -image)
        image += self.weight * dice[0] * jnp.where(dice[0] > 0, bolder - image, (image - finer) / 2)

        middle = (jnp.array(image.shape[:2], float) - 1) / 2
        y, x = jnp.indices(image.shape[:2], float) - middle[:, None, None]
        stretch, slant = 1 + self.stretch * dice[1:3], self.slant * dice[3:5]
        centre = middle + self.shift * dice[5:7]
        rows = centre[0] + stretch[0] * y + slant[0] * x
        columns = centre[1] + stretch[1] * x + slant[1] * y
        return map_coordinates(image[..., 0], [rows, columns], order=1)[..., None]

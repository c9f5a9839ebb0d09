"""Augments handwritten digits. It is seeded, so a resumed run sees the same images."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxnets as jn


@jn.register
@dataclasses.dataclass(frozen=True)
class Distortion(jn.Layer):
    """Randomly distorts `(batch, height, width, 1)` images in training, to vary the handwriting.

    Each setting is the largest change that an image can get, in either direction.

    Args:
        shift: The translation, in pixels.
        stretch: The scaling of each axis, as a fraction of its length.
        slant: The tilt of each axis, in radians. The two tilts together rotate and shear.
        weight: How far strokes thicken on each side, in pixels. They thin by up to half as much.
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
        draws = jax.random.uniform(key, (len(x), 7), minval=-1)
        return self._warped(self._thickened(x[..., 0], draws[:, 0]), draws[:, 1:])[..., None], {}

    def _thickened(self, images: jax.Array, draws: jax.Array) -> jax.Array:
        """Thickens or thins strokes. Images are pooled as channels, since that is fastest."""
        ink, share = jnp.moveaxis(images, 0, -1), self.weight * draws[None, None]
        widest = jn.MaxPool2D(3, stride=1, padding="same")
        sign = jnp.where(share > 0, 1.0, -1.0)
        change = sign * widest.apply({}, sign * ink) - ink
        return jnp.moveaxis(ink + jnp.where(share > 0, share, -share / 2) * change, -1, 0)

    def _warped(self, images: jax.Array, draws: jax.Array) -> jax.Array:
        """Samples bilinearly. `map_coordinates` would take a third of a training step."""
        (count, height, width), draws = images.shape, draws.T[..., None, None]
        y, x = jnp.indices((1, height, width), float)[1:]
        y, x = y - (height - 1) / 2, x - (width - 1) / 2
        stretch, slant, shift = 1 + self.stretch * draws[:2], self.slant * draws[2:4], draws[4:]
        # Coordinates outside the image are clipped to a blank margin, two pixels wide.
        rows = (height + 3) / 2 + self.shift * shift[0] + stretch[0] * y + slant[0] * x
        columns = (width + 3) / 2 + self.shift * shift[1] + stretch[1] * x + slant[1] * y
        rows, columns = rows.clip(0, height + 2), columns.clip(0, width + 2)
        first_rows = (height + 4) * jnp.arange(count)[:, None, None]
        corners = (first_rows + rows.astype(int)) * (width + 4) + columns.astype(int)
        # Without the barrier, XLA would compute a pixel again each time that it is sampled.
        paper = jnp.pad(images, [(0, 0), (2, 2), (2, 2)]).ravel()
        paper, corners = jax.lax.optimization_barrier((paper, corners))
        down, right = rows - jnp.floor(rows), columns - jnp.floor(columns)

        def along(step: int) -> jax.Array:
            a, b = (paper.at[corners + step + j].get(mode="promise_in_bounds") for j in (0, 1))
            return (1 - right) * a + right * b

        return (1 - down) * along(0) + down * along(width + 4)


def with_flagged_ones(
    images: np.ndarray, labels: np.ndarray, share: float, seed: int
) -> np.ndarray:
    """Returns a copy in which `share` of the upright 1s get a long upstroke, and some a base line.

    Much of Europe writes 1s this way. MNIST has few, so a model would mistake them for 7s.
    """
    random, images = np.random.default_rng(seed), images.copy()
    # Pixel positions are complex numbers, `row + 1j * column`.
    places = np.add.outer(np.arange(images.shape[1]), 1j * np.arange(images.shape[2]))

    def centre(ink: np.ndarray, rows: Any = slice(None)) -> complex:
        return (places[rows] * ink[rows]).sum() / ink[rows].sum()

    def stroke(start: complex, end: complex) -> np.ndarray:
        along = ((places - start) / (end - start)).real.clip(0, 1)
        return (1.75 - abs(start + along * (end - start) - places)).clip(0, 1)

    for index in np.flatnonzero((labels == 1) & (random.random(len(labels)) < share)):
        plain = images[index, ..., 0]
        if len(rows := np.flatnonzero(plain.max(1) > 0.5)) < 4:
            continue
        top, base = centre(plain, rows[1]), centre(plain, rows[-2])
        if (slant := -np.angle(base - top, deg=True)) > 20:
            continue  # its upstroke would lie as flat as the bar of a 7
        turn = np.radians(random.uniform(20, 60 - max(slant, 10)))
        tip = top + (base - top) * random.uniform(0.3, 0.75) * np.exp(-1j * turn)
        ink, foot = np.maximum(plain, stroke(top, tip)), 1j * random.uniform(3, 5)
        if random.random() < 0.3:
            ink = np.maximum(ink, stroke(base - foot, base + foot))
        away = centre(plain) - centre(ink)
        # Rounding to MNIST's 256 shades gives the same data if a run resumes on another machine.
        plain[:] = np.roll(np.round(255 * ink) / 255, (round(away.real), round(away.imag)), (0, 1))
    return images

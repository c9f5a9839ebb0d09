"""The parts that several architectures have: rotary positions, sliding windows and a head."""

import functools
from typing import Any

import numpy as np

from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Config, Part
from jaxnets.layers._dense import Dense
from jaxnets.layers._positions import RotaryPositions
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder

FULL, SLIDING = "full_attention", "sliding_attention"
_ROPE_TYPES = "default", "linear", "llama3"
_ROPE_SETTINGS = hub.Known(
    "rope_type type rope_theta factor low_freq_factor high_freq_factor",
    "original_max_position_embeddings",
    assumed={"partial_rotary_factor": 1.0},
)


def rotary(config: Config, size: int, base: Any, fields: dict[str, Any]) -> RotaryPositions:
    """Builds the rotary positions for heads of width `size`.

    `base` is the top-level setting of older configs. `fields` has the config's dicts of rotary
    settings by name. Each overrides `base` and those before it.
    """
    given: dict[str, Any] = {}
    for field, settings in fields.items():
        if isinstance(settings, dict):
            kind = settings.get("rope_type", settings.get("type", "default"))
            if kind not in _ROPE_TYPES:
                raise config.unsupported(f"a {field} of rope_type", kind, _ROPE_TYPES)
        given |= _ROPE_SETTINGS.check(config.path, settings or {}, field)
    number = functools.partial(config.read, kind="factor", within=given)
    base = config.read("rope_theta", "base", base, given)
    kind, scales = given.get("rope_type", given.get("type")), None
    if kind == "linear":
        scales = np.full(size // 2, 1 / number("factor"))
    elif kind == "llama3":  # low frequencies are divided by the factor, and high ones are kept
        rates = base ** (-np.arange(0, size, 2) / size)
        turns = number("original_max_position_embeddings") * rates / (2 * np.pi)
        bounds = number("low_freq_factor"), number("high_freq_factor")
        scales = np.interp(turns, bounds, (1 / number("factor"), 1))
    return RotaryPositions(size, base=base, scales=None if scales is None else tuple(scales))


def layer_types(config: Config, otherwise: list[str]) -> list[str]:
    """Returns `FULL` or `SLIDING` for each block, from the config or else from `otherwise`."""
    types = config.given.get("layer_types") or otherwise
    if not isinstance(types, list) or len(types) != config.layers:
        raise hub.damaged(config.path, f"expected {config.layers} layer_types, got {types!r:.60}")
    if others := [kind for kind in types if kind not in (FULL, SLIDING)]:
        raise config.unsupported("layer_types", others[0], [FULL, SLIDING])
    return types


def repeating(blocks: list[TransformerBlock]) -> TransformerEncoder:
    """Builds an encoder from the shortest pattern whose repetition gives these blocks."""
    period = next(n for n in range(1, len(blocks) + 1) if blocks[n:] == blocks[:-n])
    return TransformerEncoder(tuple(blocks[:period]) if period > 1 else blocks[0], len(blocks))


def lm_head(config: Config) -> list[Part]:
    return [Part(Dense(config.features, config.vocabulary, bias=False), "lm_head")]

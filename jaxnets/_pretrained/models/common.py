"""The parts that several architectures have."""

import math
from typing import Any

import numpy as np

from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Config
from jaxnets._pretrained.names import Module, Names, Part, Rows, chain, joined
from jaxnets._pretrained.settings import MOST_FEATURES, MOST_HEADS, MOST_TOKENS, Settings
from jaxnets.layers._activation import Activation
from jaxnets.layers._dense import Dense
from jaxnets.layers._dropout import Dropout
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._language import LanguageModel
from jaxnets.layers._normalization import LayerNorm
from jaxnets.layers._patches import ClassToken, Patches
from jaxnets.layers._pooling import FirstStep
from jaxnets.layers._positions import LearnedPositions, RotaryPositions
from jaxnets.layers._transformer import TransformerBlock, TransformerEncoder

FULL, SLIDING = "full_attention", "sliding_attention"
_ROPE_TYPES = "default", "linear", "llama3"
_ROPE_SETTINGS = hub.Known(
    "rope_type type rope_theta factor low_freq_factor high_freq_factor",
    "original_max_position_embeddings",
    assumed={"partial_rotary_factor": 1.0},
)

# Inputs


def token_embedding(config: Config, features: int, name: str, *copies: str) -> Part:
    layer = Embedding(config.read_int("vocab_size", MOST_TOKENS), features, dtype=config.dtype)
    return Part(layer, Module(name, copies=copies))


def positions(config: Config, features: int, padding: int | None = None) -> tuple[Part, int]:
    """Returns BERT's learned positions and their number. RoBERTa's follow the id of `padding`."""
    rows = config.read_int("max_position_embeddings", MOST_TOKENS)
    if (first := 0 if padding is None else padding + 1) >= rows:
        raise hub.damaged(config.path, f"none of its {rows} positions follows pad_token_id")
    table = Rows("embeddings.position_embeddings.weight", (rows, features), first)
    layer = LearnedPositions(rows - first, features, count_kept=padding is not None)
    return Part(layer, {"table": table}), layer.max_length


def patches(config: Config, features: int) -> list[Part]:
    """Returns ViT's patches and class token, whose positions are rows of one tensor."""
    size, image = (
        config.read_ints(name, MOST_FEATURES, 2) for name in ("patch_size", "image_size")
    )
    grid = image[0] // size[0], image[1] // size[1]
    if not all(grid):
        raise hub.damaged(config.path, "its patch_size is larger than its image_size")
    table = Rows("embeddings.position_embeddings", (1, 1 + math.prod(grid), features))
    channels = config.read_int("num_channels", MOST_HEADS)
    return [
        Part(
            Patches(channels, features, size, grid=grid, dtype=config.dtype),
            {"": "embeddings.patch_embeddings.projection", "positions": table._replace(first=1)},
        ),
        Part(
            ClassToken(features, position=True),
            {"token": Rows("embeddings.cls_token", (1, 1, features)), "position": table},
        ),
    ]


# Blocks


def stack(blocks: list[TransformerBlock], prefix: str, names: Names, last_norm: str = "") -> Part:
    """Returns an encoder of the shortest pattern whose repetition gives these blocks.

    `names` are those of each block, within `prefix` and its number.
    """
    period = next(n for n in range(1, len(blocks) + 1) if blocks[n:] == blocks[:-n])
    encoder = TransformerEncoder(tuple(blocks[:period]) if period > 1 else blocks[0], len(blocks))
    block, found = Part(blocks[0], names), dict[str, Any]()
    for i, child in enumerate(encoder._children):
        found |= block.under(child, f"{prefix}.{i}.") if i < len(blocks) else {child: last_norm}
    return Part(encoder, found)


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
    number = Settings(config.path, given, config.reader).read_number
    base = number("rope_theta", base, minimum=1)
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
    types, count = config.given.get("layer_types") or otherwise, len(otherwise)
    if not isinstance(types, list) or len(types) != count:
        raise hub.damaged(config.path, f"expected {count} layer_types, got {types!r:.60}")
    if others := [kind for kind in types if kind not in (FULL, SLIDING)]:
        raise config.unsupported("layer_types", others[0], [FULL, SLIDING])
    return types


# Heads


def pooler(config: Config, name: str = "pooler.dense", activation: str = "tanh") -> list[Part]:
    dense = Dense(config.body.features, config.body.features)
    return [Part(FirstStep()), Part(dense, name), Part(Activation(activation))]


def classifier(config: Config, rate: float, name: str = "classifier") -> list[Part]:
    return [Part(Dropout(rate)), Part(Dense(config.body.features, config.label_count), name)]


def roberta_classifier(config: Config, rate: float) -> Part:
    first, *rest = pooler(config, "classifier.dense")
    dropout, scores = classifier(config, rate, "classifier.out_proj")
    return config.body.then(first, dropout, *rest, dropout, scores)


def mlm_decoder(config: Config, name: str, bias: bool = True) -> Part:
    """Returns the last layer of a head for masked words, with its own copy of any tied weight."""
    table, is_tied = config.body.parts[0].names[""], config.given.get("tie_word_embeddings", True)
    layer = Dense(config.body.features, config.vocabulary or 0, bias=bias)
    return Part(layer, Module(name, tied_to=table.name if is_tied else "", shares_bias=True))


def mlm_head(config: Config, activation: str, eps: float, dense: str, norm: str, last: str) -> Part:
    features = config.body.features
    return config.body.then(
        Part(Dense(features, features), dense),
        Part(Activation(activation)),
        Part(LayerNorm(features, eps=eps), norm),
        mlm_decoder(config, last),
    )


def language_model(
    config: Config, body: Part | None = None, encoder: Part | None = None, **settings: Any
) -> Part:
    """Returns the model with `lm_head`. By default its body is all that follows the embedding."""
    table, *later = config.body.parts
    embedding: Any = table.layer
    children, head = {"embedding": table, "body": body or chain(*later)}, None
    if not config.read_flag("tie_word_embeddings"):
        head = Dense(embedding.features, embedding.vocabulary, bias=False)
        children["head"] = Part(head, "lm_head")
    elif isinstance(own := table.names[""], Module):
        children["embedding"] = Part(embedding, own._replace(copies=(*own.copies, "lm_head")))
    if encoder:
        children["encoder"], settings["encoder"] = encoder, encoder.layer
    model = LanguageModel(
        embedding, children["body"].layer, head, max_length=config.body.max_length, **settings
    )
    return joined(model, *children.values())

"""Reads `config.json`, and refuses a model that our layers would compute wrongly."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxnets._errors import InputError
from jaxnets._pretrained import hub, known
from jaxnets.layers._base import Layer
from jaxnets.layers._composite import Composite

ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
    "relu": "relu",
}
# The usual key in config.json for each of these fields of `Config`.
SIZES = {
    "vocabulary": "vocab_size",
    "positions": "max_position_embeddings",
    "features": "hidden_size",
    "hidden": "intermediate_size",
    "heads": "num_attention_heads",
    "layers": "num_hidden_layers",
}
# The largest value of each kind of size, all far above any real model's.
_LIMITS = {
    **dict.fromkeys(("vocabulary", "positions", "id"), 2**24),
    **dict.fromkeys(("features", "hidden", "labels"), 2**20),
    **dict.fromkeys(("heads", "head_features", "types"), 2**12),
    "layers": 2**10,
}
_FROM_ZERO = {"padding": "id", "id": "id", "depth": "layers"}  # each with the kind of its limit


class Slice(NamedTuple):
    """Part `number` of `parts` equal slices of a fused layer's outputs, such as a fused QKV."""

    name: str
    number: int = 0
    parts: int = 1


class Part(NamedTuple):
    """One of our layers, and the name under which a checkpoint stores its tensors.

    For a composite, `stored` maps each child's path to its name. A layer that `may_be_tied` uses
    the word embeddings if the checkpoint has no weight for it.
    """

    layer: Layer
    stored: str | Mapping[str, str | Slice] = ""
    may_be_tied: bool = False


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Describes how one model family names its settings and tensors, and which layers it has."""

    prefix: str  # precedes the names of the body's tensors in a checkpoint that has a head
    settings: Mapping[str, str]  # the key in config.json for each field of `Config` that it has
    words: str  # the stored name of the token embeddings
    body: Callable[["Config"], list[Part]]  # the layers from those to the last hidden states
    blocks: str  # the stored name of the list of blocks
    block: Mapping[str, str | Slice]  # the stored name for each path in our `TransformerBlock`
    # The layers of each head that it can have. A model with a "causal" head is a decoder.
    heads: Mapping[str, Callable[["Config"], list[Part]]]
    # The values that `transformers` uses for settings that config.json leaves out.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Settings that change what it computes, each with the only supported value.
    assumed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Whether a setting's usual key in `SIZES` overrides the architecture's own.
    has_aliases: bool = False
    is_transposed: bool = False  # whether blocks store weights `(in, out)`, unlike PyTorch


@dataclasses.dataclass(frozen=True)
class Config:
    """A model's validated settings.

    `given` is the content of the file at `path`, with the architecture's defaults filled in.
    `reader` names the function that the user called, for errors. In an architecture that has the
    setting `padding`, position ids start at `padding + 1`.
    """

    path: Path
    given: dict[str, Any]
    architecture: Architecture
    reader: str
    vocabulary: int = 0
    positions: int = 0
    features: int = 0
    hidden: int = 0
    heads: int = 0
    layers: int = 0
    types: int = 2
    padding: int = 1
    activation: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    head_dropout: float | None = None
    eps: float = 1e-12

    def unsupported(self, name: str, value: Any, supported: Any) -> InputError:
        return hub.unsupported(self.path, name, value, supported, self.reader)

    def read(self, name: str, kind: str, otherwise: Any = None, within: Any = None) -> Any:
        """Returns the setting `name` from the file, or from the dict `within` if one is given.

        `kind` selects how it is validated, and `otherwise` replaces a missing or null value.
        """
        value = (self.given if within is None else within).get(name)
        value = otherwise if value is None else value
        if kind == "activation":
            if value not in list(ACTIVATIONS):
                raise self.unsupported(name, value, ACTIVATIONS)
            return ACTIVATIONS[value]
        if expected := _expected_instead(kind, value):
            raise hub.damaged(self.path, f"expected {name} to be {expected}, got {value!r:.60}")
        return value

    def stack(self, encoder: Composite, last_norm: str = "") -> Part:
        """Pairs a `TransformerEncoder` with the stored names of its blocks and its final norm."""
        names, stored = self.architecture, dict[str, str | Slice]()
        for i, child in enumerate(encoder._children):
            stored |= {child: last_norm} if i == self.layers else {}
            for ours, theirs in names.block.items():
                own = theirs if isinstance(theirs, Slice) else Slice(theirs)
                stored[f"{child}/{ours}"] = own._replace(name=f"{names.blocks}.{i}.{own.name}")
        return Part(encoder, stored)

    def has(self, setting: str) -> bool:
        return setting in self.architecture.settings

    @property
    def max_length(self) -> int:
        return self.positions - (self.padding + 1 if self.has("padding") else 0)

    @property
    def class_name(self) -> str:
        """The name of the `transformers` class that was saved, such as `BertForMaskedLM`."""
        names = self.given.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else "Model"

    @property
    def has_head(self) -> bool:
        return self.class_name.endswith("HeadModel") or not self.class_name.endswith("Model")

    @property
    def label_count(self) -> int:
        names = self.given.get("id2label")
        return self.read("num_labels", "labels", len(names) if isinstance(names, dict) else 2)

    @property
    def labels(self) -> list[str]:
        names, count = self.given.get("id2label"), self.label_count
        try:
            if names is None or len(names) != count:
                return [f"LABEL_{i}" for i in range(count)]
            return [str(names[str(i)]) for i in range(count)]
        except (LookupError, TypeError):
            raise hub.damaged(self.path, "expected id2label to name each class from 0") from None


def read_config(path: Path, architectures: Mapping[str, Architecture], reader: str) -> Config:
    """Reads and validates a config. `reader` names the function that the user called."""
    given = hub.read_json(path)
    if "model_type" not in given:
        raise InputError(f'{path} has no model_type; if it is a BERT, add "model_type": "bert"')
    if given["model_type"] not in list(architectures):
        raise hub.unsupported(path, "model_type", given["model_type"], architectures, reader)
    architecture = architectures[given["model_type"]]
    assumed = {**known.ASSUMED, "is_causal": "causal" in architecture.heads, **architecture.assumed}
    names = (name for each in architectures.values() for name in each.settings.values())
    hub.Known(*known.IN_CONFIG, *names, assumed=assumed).check(path, given)
    for ours in ("positions", "features", "heads", "layers") if architecture.has_aliases else ():
        if SIZES[ours] in given:
            given[architecture.settings[ours]] = given[SIZES[ours]]

    config = Config(path, {**architecture.defaults, **given}, architecture, reader)
    settings = {
        ours: config.read(name, ours, None if name in given else getattr(Config, ours) or None)
        for ours, name in architecture.settings.items()
    }
    config = dataclasses.replace(config, **settings)
    if config.features % config.heads and not config.given.get("head_dim"):
        raise hub.damaged(path, f"{config.heads} heads do not divide {config.features} features")
    if config.max_length < 1:
        raise hub.damaged(path, f"none of its {config.positions} positions follows pad_token_id")
    architecture.body(config)  # which checks the other settings, before any weights are fetched
    return config


def _expected_instead(setting: str, value: Any) -> str | None:
    """Returns None if `value` is valid, and otherwise a description of what was expected."""
    is_number, is_integer = type(value) in (int, float), type(value) is int
    if setting == "eps":
        return None if is_number and 1e-24 <= value < math.inf else "at least 1e-24"
    if setting == "factor":
        return None if is_number and 0 < value < math.inf else "a positive number"
    if setting == "base":
        return None if is_number and 1 <= value < math.inf else "at least 1"
    if setting.endswith("dropout"):
        is_unset = value is None and setting == "head_dropout"
        return None if is_unset or (is_number and 0 <= value <= 1) else "from 0 to 1"
    least, most = int(setting not in _FROM_ZERO), _LIMITS[_FROM_ZERO.get(setting, setting)]
    return None if is_integer and least <= value <= most else f"an integer from {least} to {most:,}"

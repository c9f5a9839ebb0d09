"""Reads `config.json`, and refuses a model that our layers would compute wrongly."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxnets._errors import InputError
from jaxnets._pretrained import hub, known
from jaxnets._pretrained.names import Part, chain
from jaxnets._pretrained.settings import MOST_FEATURES, Settings

# The head for each suffix of a `transformers` class name.
_HEADS = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForImageClassification": "image",
    "ForMaskedLM": "masked",
    "ForPreTraining": "masked",
    "ForCausalLM": "causal",
    "LMHeadModel": "causal",
    "ForConditionalGeneration": "seq2seq",
    "Model": "none",
}
CLASSIFYING, GENERATING = ("sequence", "token", "image"), ("causal", "seq2seq")
BARE = "none", "pooler"  # these heads are part of the base model in `transformers`
# A setting of our own, for a config that calls its head tied while the file has another.
WAS_TIED = "_was_tied"


class Body(NamedTuple):
    """The layers from the input to the last hidden states, which have `features`."""

    parts: list[Part]
    features: int
    max_length: int | None = None

    def then(self, *head: Part) -> Part:
        return chain(*self.parts, *head)


class Head(NamedTuple):
    """The `transformers` class that has a head, and a function that builds the whole model."""

    class_name: str
    build: Callable[["Config"], Part] = lambda config: config.body.then()


@dataclasses.dataclass(frozen=True)
class Architecture:
    """One family of models.

    Attributes:
        prefix: Precedes the names of the body's tensors in a checkpoint that has a head.
        body: Builds the body.
        heads: Each head that it can have, by our name for it.
        settings: The names of those that it reads, besides any in the other fields, as for `Known`.
        defaults: The values that `transformers` uses for settings that config.json leaves out.
        assumed: Settings that change what it computes, each with the only supported value.
        aliases: Other names for its settings, which take precedence.
        dropouts: The settings for the rates on hidden states and on attention, if it has two.
        spare: The beginnings of the names of tensors that its checkpoints carry and do not use.
        renamed: Where a module in `transformers` is named otherwise than in files, as PEFT must
            know. Each piece of a stored name has its replacement, or one for each fused part.
    """

    prefix: str
    body: Callable[["Config"], Body]
    heads: Mapping[str, Head]
    settings: str
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    assumed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    dropouts: tuple[str, str] | None = None
    spare: tuple[str, ...] = ()
    renamed: Mapping[str, str | tuple[str, ...]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Config(Settings):
    """A model's config.json, with its architecture's defaults. `dtype` is the one to compute in."""

    architecture: Architecture
    dtype: str | None = None

    @functools.cached_property
    def body(self) -> Body:
        return self.architecture.body(self)

    @property
    def vocabulary(self) -> int | None:
        """The number of tokens, or None for a model of images."""
        return getattr(self.body.parts[0].layer, "vocabulary", None)

    @property
    def class_name(self) -> str:
        """The name of the `transformers` class that was saved, such as `BertForMaskedLM`."""
        names = self.given.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else "Model"

    @property
    def head(self) -> str | None:
        """The head that the model was saved with, or None if that head is not supported."""
        head = next((head for end, head in _HEADS.items() if self.class_name.endswith(end)), None)
        return head if head in self.architecture.heads else None

    @property
    def has_head(self) -> bool:
        return self.class_name.endswith("HeadModel") or not self.class_name.endswith("Model")

    @property
    def label_count(self) -> int:
        names = self.given.get("id2label")
        return self.read_int(
            "num_labels", MOST_FEATURES, len(names) if isinstance(names, dict) else 2
        )

    @property
    def labels(self) -> list[str]:
        names, count = self.given.get("id2label"), self.label_count
        try:
            if names is None or len(names) != count:
                return [f"LABEL_{i}" for i in range(count)]
            return [str(names[str(i)]) for i in range(count)]
        except (LookupError, TypeError):
            raise hub.damaged(self.path, "expected id2label to name each class from 0") from None

    def is_in_base(self, name: str) -> bool:
        """Whether `transformers` keeps a tensor or a module in the base model, under the prefix."""
        return name.partition(".")[0] in self._base_modules

    def full_name(self, name: str, head: str) -> str:
        """Returns a tensor's or a module's name in the `transformers` class that has `head`."""
        has_prefix = self.architecture.prefix and head not in BARE and self.is_in_base(name)
        return f"{self.architecture.prefix}.{name}" if has_prefix else name

    @functools.cached_property
    def _base_modules(self) -> set[str]:
        names = (own.name for part in self.body.parts for own in part.names.values())
        return {"pooler", *(name.partition(".")[0] for name in names)}


def checked_config(
    path: Path, given: dict[str, Any], architectures: Mapping[str, Architecture], reader: str
) -> Config:
    """Validates the settings from a file. `reader` names the function that the user called."""
    if "model_type" not in given:
        raise InputError(f'{path} has no model_type; if it is a BERT, add "model_type": "bert"')
    if given["model_type"] not in list(architectures):
        raise hub.unsupported(path, "model_type", given["model_type"], architectures, reader)
    architecture = architectures[given["model_type"]]
    assumed = {**known.ASSUMED, "is_causal": "causal" in architecture.heads, **architecture.assumed}
    assumed |= {} if "seq2seq" in architecture.heads else {"is_encoder_decoder": False}
    # A setting of one architecture changes nothing in another, since it is not read there.
    names = (name for a in architectures.values() for name in (a.settings, *a.defaults, *a.aliases))
    hub.Known(*known.IN_CONFIG, *names, assumed=assumed).check(path, given)
    aliased = {own: given[alias] for alias, own in architecture.aliases.items() if alias in given}
    config = Config(path, {**architecture.defaults, **given, **aliased}, reader, architecture)
    _ = config.body  # building it checks the settings, before any weights are fetched
    for name in architecture.dropouts or ():
        config.read_rate(name)
    return config

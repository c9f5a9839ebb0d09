"""A language model, and the splitting of any model into its body and its head."""

import copy
import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnets.layers._arrays import to_common_dtype
from jaxnets.layers._base import ANY_KEYWORD, OPTIONAL, Layer, Params
from jaxnets.layers._checks import check_number, check_sizes, is_count, unpack
from jaxnets.layers._composite import Composite
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._int8 import Int8Dense, Int8Embedding
from jaxnets.layers._lora import LoRA
from jaxnets.layers._pass import in_pass
from jaxnets.layers._registry import built_in
from jaxnets.layers._run import Run
from jaxnets_kernels import project


@built_in
@dataclasses.dataclass(frozen=True)
class LanguageModel(Composite):
    """Maps token ids to logits: integers `(..., time) -> (..., time, vocabulary)`.

    - `embedding` is an `Embedding`.
    - `body` maps the embedding's vectors to the head's input. It is typically a
      `TransformerEncoder`.
    - `head` is a layer, or None for a head that is tied to the embedding: `x @ table.T`.
    - `max_length` is the context length, beyond which `jn.generate` refuses to go. None means no
      limit.
    - `logit_scale` multiplies the head's input.
    - `encoder` makes it an encoder-decoder. `apply` then takes the ids of a second sequence as
      `source=`, with `source_mask=`. They go through the same embedding and the encoder, and reach
      the body as `context=`. With a carry, only the first call of `run` needs them.
    - `start` is the id with which `jn.generate` begins an encoder-decoder's output.

    >>> import jax, jaxnets as jn
    >>> body = jn.TransformerEncoder(jn.TransformerBlock(8, 2, causal=True, rotary=True), 2)
    >>> model = LanguageModel(Embedding(100, 8, init_scale=0.02), body)
    >>> model.apply(model.init(jax.random.key(0)), jnp.arange(5)).shape
    (5, 100)
    """

    embedding: Embedding
    body: Layer
    head: Layer | None = None
    _: dataclasses.KW_ONLY
    max_length: int | None = None
    logit_scale: float = dataclasses.field(default=1.0, metadata=OPTIONAL)
    encoder: Layer | None = dataclasses.field(default=None, metadata=OPTIONAL)
    start: int = dataclasses.field(default=0, metadata=OPTIONAL)
    # Set by `split_head`: "front" runs everything before the head, and "head" runs only the head.
    _part: str | None = dataclasses.field(default=None, init=False, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        fits = isinstance(self.embedding, Embedding) and isinstance(self.body, Layer)
        if not (fits and isinstance(self.head, Layer | None)):
            raise TypeError(
                "LanguageModel: expected an Embedding, a layer, and a layer or None, got "
                f"{self.embedding!r}, {self.body!r} and {self.head!r}"
            )
        if self.max_length is not None:
            check_sizes(self, "max_length")
        check_number(self, "logit_scale", -math.inf, math.inf)
        takes_context = self.body._keywords & {"context", ANY_KEYWORD}
        if self.encoder is not None and not (isinstance(self.encoder, Layer) and takes_context):
            raise TypeError(
                "LanguageModel: expected a layer as its encoder, and a body that takes context=, "
                f"such as blocks with cross_attention=True, got {self.encoder!r} and {self.body!r}"
            )
        if not is_count(self.start, 0) or self.start >= self.embedding.vocabulary:
            raise ValueError(f"LanguageModel: expected start to be an id, got {self.start!r}")

    def init_carry(self, batch_shape: tuple[int, ...], length: int, dtype: Any = "float32") -> Any:
        """Returns the carry that `run` starts from. An encoder has no part in it."""
        return Composite.init_carry(self._with(encoder=None), batch_shape, length, dtype)

    def forward(
        self,
        run: Run,
        x: Any,
        mask: Array | None,
        source: Any = None,
        source_mask: Any = None,
        **keywords: Any,
    ) -> Array:
        if self._part != "head":
            x = run("embedding", x, mask, **keywords)
            x = run("body", x, mask, **keywords, **self._encoded(run, source, source_mask))
            x = x * self.logit_scale if self.logit_scale != 1 else x
            mask = self.body.output_mask(mask)
        if self._part == "front":
            return x
        if self.head is not None:
            return run("head", x, mask, **keywords)
        if isinstance(self.embedding, Int8Embedding):
            return self.embedding._score(run.params["embedding"], x, mask)
        x, table = to_common_dtype(x, self._table(run.params))
        return project(x, table.T, mask=mask)

    def _encoded(self, run: Run, source: Any, mask: Any) -> dict[str, Any]:
        """Returns the keywords with which the body attends to the source, if there is one."""
        if self.encoder is None or (source is None and run.carry):
            return {}
        if source is None:
            raise ValueError(f"{self!r}: expected source=, the ids for its encoder, got None")
        whole = copy.copy(run)  # the encoder reads all its steps at once, even when decoding
        whole.carry = None
        with in_pass(is_stepwise=False):
            context = whole.chain(["embedding", "encoder"], source, mask)
        return {"context": context, "context_mask": self.encoder.output_mask(mask)}

    def output_mask(self, mask: Array | None) -> Array | None:
        return Composite.output_mask(self._with(encoder=None), mask)

    @property
    def _keywords(self) -> frozenset[str]:
        if self.encoder is not None:
            return super()._keywords - {"context", "context_mask"}
        return super()._keywords - {"source", "source_mask"}

    def _table(self, params: Params) -> Array:
        """Returns the embedding's table in floating point, which a tied head multiplies by."""
        layer, own = self.embedding, params["embedding"]
        if isinstance(layer, Int8Embedding):
            return layer.apply(own, jnp.arange(layer.vocabulary))
        return unpack(layer, own, table=(layer.vocabulary, layer.features))[0]


def split_head(model: Layer) -> tuple[Composite, Composite] | None:
    """Splits a model into the part before its last dense layer, and that layer.

    Both parts take the whole model's parameters and state. The result is None unless the model is
    known to end in a dense layer or a tied head.
    """
    if type(model) is LanguageModel and type(model.head) in (type(None), Dense, Int8Dense, LoRA):
        return model._with(_part="front"), model._with(_part="head")
    if type(model) is Sequential and model.layers and type(model[-1]) in (Dense, Int8Dense, LoRA):
        return model[:-1], model[-1:]
    return None


def head_arrays(head: Any, params: Params) -> dict[str, Any]:
    """Returns a `split_head` head's `weight`, and `bias` or `transposed`, by name.

    They are the keywords of `linear_cross_entropy`.
    """
    if isinstance(head, LanguageModel) and head.head is None:
        return {"weight": head._table(params), "transposed": True}
    *_, (name, layer) = head._children.items()
    return dict(zip(("weight", "bias"), layer._affine(params[name]), strict=True))

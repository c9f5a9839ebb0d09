"""Loads and saves pretrained models, and prepares their input. See docs/pretrained.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax

from jaxnets._io import PathLike
from jaxnets._pretrained import hub
from jaxnets._pretrained.images import ImageProcessor, read_processor
from jaxnets._pretrained.load import config_of, load_with_head, text_config_of
from jaxnets._pretrained.save import save
from jaxnets._pretrained.scanned import scanned
from jaxnets._pretrained.tokenizer.truncation import truncating_tokenizer
from jaxnets._pretrained.weights import in_jax
from jaxnets._transforms.layout import Layout, Sharding
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def load_pretrained(
    name_or_folder: PathLike,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    head: str | None = None,
    scan: bool = False,
    mesh: jax.sharding.Mesh | None = None,
    sharding: Sharding | None = None,
) -> Checkpoint:
    """Loads a pretrained model as a `Checkpoint`, with the head that it was saved with.

    It reads the encoders BERT, DistilBERT, RoBERTa, XLM-RoBERTa, MPNet and ModernBERT; the decoders
    GPT-2, Llama, Mistral, Qwen2 and Qwen3; T5; and the image models ViT, DINOv2 and ResNet.

    `name_or_folder` is a name on the Hugging Face hub, or a folder with `config.json` and
    safetensors weights. `revision` is a branch, tag or commit on the hub. `dtype` is the dtype to
    compute in, such as `"bfloat16"`; parameters are always float32. `head` overrides the head that
    `config.json` names.

    With `scan`, the equal blocks are in a `jn.Scan` named `"blocks"`. `mesh` and `sharding` are as
    for `jn.fit`; each device then reads only its own part of the files.

    `model.apply(params, ids, mask=mask, types=types)` takes token ids, a mask and, for an encoder's
    sentence pairs, token types, each `(..., time)`. An image model takes
    `(..., height, width, channels)`, and a ResNet also needs its `state`. The output depends on the
    head:

    - `"sequence"` or `"image"`: logits, `(..., labels)`.
    - `"token"`: logits, `(..., time, labels)`.
    - `"masked"`: token logits, `(..., time, vocabulary)`.
    - `"causal"`: next-token logits, `(..., time, vocabulary)`, from a `jn.LanguageModel`.
    - `"seq2seq"`: the same, for the decoder's ids, given those of the encoder as `source=`.
    - `"pooler"`: the pooler's vector, `(..., features)`.
    - `"none"`: the last hidden states, `(..., time, features)`, with zeros where masked. For T5
      they are its encoder's, and for a ResNet `(..., height, width, features)`.

    The checkpoint's metadata has `architecture`, `features`, `max_length`, `vocabulary`, `head`,
    `labels` (empty unless the head classifies) and `unused`, the names of the tensors that were not
    read. A language model's also has `end`, the ids that end a text.
    """
    source = hub.at_revision(name_or_folder, revision)
    loaded = load_with_head(source, config_of(source, "load_pretrained"), dtype, head)
    loaded = scanned(loaded) if scan else loaded
    return in_jax(loaded, Layout.of(loaded.model, mesh, sharding))


def load_tokenizer(
    name_or_folder: PathLike, *, revision: str | None = None, max_length: int | None = None
) -> "Tokenizer":
    """Loads the `tokenizers.Tokenizer` of a model that `load_pretrained` reads.

    `name_or_folder` and `revision` are as for `load_pretrained`, and the files come from the same
    commit as the model.

    The tokenizer truncates a text or a pair to `max_length` tokens, by default the model's limit,
    which for a sentence-transformers model is that of `jn.text.Encoder`.
    Its `encode_batch` pads to the longest text, so that `ids`, `attention_mask` and `type_ids` each
    stack into an array `(texts, time)`.
    """
    source = hub.at_revision(name_or_folder, revision)
    config = text_config_of(source, "load_tokenizer")
    tokenizer = truncating_tokenizer(source, config, max_length)
    padding = config.read_token("pad_token_id") or 0
    tokenizer.enable_padding(pad_id=padding, pad_token=tokenizer.id_to_token(padding) or "")
    return tokenizer


def load_image_processor(
    name_or_folder: PathLike, *, revision: str | None = None
) -> ImageProcessor:
    """Loads the function that turns photos into the input of a model from `load_pretrained`.

    `name_or_folder` and `revision` are as for `load_pretrained`. The result takes paths or Pillow
    images, and returns float32 `(n, height, width, 3)`. It needs Pillow, from the extra `images`.
    """
    source = hub.at_revision(name_or_folder, revision)
    return read_processor(source, config_of(source, "load_image_processor"))


def save_pretrained(
    folder: PathLike,
    model: Layer,
    params: Params,
    state: State | None = None,
    *,
    like: PathLike,
    revision: str | None = None,
    labels: Sequence[str] | None = None,
) -> None:
    """Writes a model to a new `folder` that `transformers` or sentence-transformers opens.

    `model` comes from `load_pretrained`, an `Encoder` or a `Generator`, and may have been trained.
    `like` and `revision` name the pretrained model that it came from, whose config and tokenizer or
    image processor are saved with it. It may have any head of that architecture, with any number
    of classes, which `labels` names. A model that differs in another way is refused with an error
    that names the layer.

    A model with adapters from `jn.lora` is written in PEFT's format, without its base.

    The folder must be new or empty, and appears whole or not at all.
    """
    check_model(model)
    given = Checkpoint(model, params, state or {})
    save(Path(folder).expanduser(), given, hub.at_revision(like, revision), labels)

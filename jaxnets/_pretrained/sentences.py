"""Loads a sentence-transformers model: an encoder, its pooling, and the layers after that."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from jaxnets._errors import DAMAGE, InputError
from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Config
from jaxnets._pretrained.load import load_encoder, sequential, text_config_of
from jaxnets._pretrained.names import Part, entries_of
from jaxnets._pretrained.settings import MOST_FEATURES, Settings
from jaxnets._pretrained.tensors import Tensors
from jaxnets._pretrained.tokenizer.truncation import transformer_settings, truncating_tokenizer
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._activation import Activation
from jaxnets.layers._base import Layer
from jaxnets.layers._dense import Dense
from jaxnets.layers._normalization import UnitNorm
from jaxnets.layers._pooling import SentencePooling

# The older flags, in the order in which their vectors are joined, and the modes that they mean.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS = {
    "Identity": "linear",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_MOST_MODULES = 32  # and as many modes of pooling
_MODULE = hub.Known("idx name path type", assumed={"kwargs": []})
_GENERAL = hub.Known(
    "prompts default_prompt_name truncate_dim __version__ requirements similarity_fn_name",
    assumed={"model_type": "SentenceTransformer"},
)
_POOLING = hub.Known(
    "pooling_mode include_prompt embedding_dimension word_embedding_dimension", *POOLING_FLAGS
)
_ON_SENTENCES = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
_DENSE = hub.Known(
    "in_features out_features bias activation_function",
    assumed=_ON_SENTENCES | {"use_residual": False},
)
_NORMALIZE = hub.Known("__version__", assumed=_ON_SENTENCES)
# The Transformer must turn plain texts into the last hidden states.
_PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_TRANSFORMER = hub.Known(
    "*",
    assumed={"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"},
)


class SentenceModel(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Any
    width: int
    whole_width: int  # the model's output width, before embeddings are truncated to `width`
    prompts: dict[str, str]
    default_prompt: str | None  # a key of `prompts`
    pools_prompt: bool  # whether the pooling includes the prompt's tokens


def load_sentence_model(source: hub.Source, max_length: int | None) -> SentenceModel:
    try:
        return _load(source, max_length)
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(
            f"the sentence-transformers files of {source} are damaged ({type(error).__name__}: "
            f"{error}); download or copy them again"
        ) from error


def _load(source: hub.Source, max_length: int | None) -> SentenceModel:
    config = text_config_of(source, "Encoder")
    if path := hub.fetch_optional(source, "modules.json"):
        general = hub.read_optional(source, "config_sentence_transformers.json", _GENERAL)
        (_, pooling_folder), *later = modules_in(path)
        _check_transformer(source)
        pooling = _POOLING.check(*_settings(source, pooling_folder))
    else:
        general, later, pooling = {}, [], {"pooling_mode": _usual_pooling(source, config)}
    tokenizer = truncating_tokenizer(source, config, max_length)

    modes = pooling.get("pooling_mode") or [m for f, m in POOLING_FLAGS.items() if pooling.get(f)]
    modes = (modes,) if isinstance(modes, str) else tuple(modes or ["mean"])
    if len(modes) > _MOST_MODULES:
        raise ValueError(f"pooling_mode has {len(modes):,} modes, and the limit is {_MOST_MODULES}")
    head: list[tuple[Layer, Any]] = [(SentencePooling(modes), {})]
    width = config.body.features * len(modes)
    for kind, folder in later:
        if kind == "Normalize":
            hub.read_optional(source, f"{folder}/config.json", _NORMALIZE, rare=True)
            head.append((UnitNorm(), {}))
        else:
            dense, activation = _dense(source, config, folder, width)
            weights, _ = Tensors(source, config, f"{folder}/").fill(
                entries_of(Part(dense, "linear"))
            )
            head += [(dense, weights), (activation, {})]
            width = dense.outputs

    kept = general.get("truncate_dim") or width
    if type(kept) is not int or kept < 1:
        raise ValueError(f"expected truncate_dim to be a positive integer, got {kept!r:.60}")
    encoder: Any = load_encoder(source, config)
    layers = *encoder.model.layers, *(layer for layer, _ in head)
    params = [*encoder.params.values(), *(params for _, params in head)]
    return SentenceModel(
        sequential(layers, params, config),
        tokenizer,
        min(width, kept),
        width,
        {name: text or "" for name, text in (general.get("prompts") or {}).items()},
        general.get("default_prompt_name"),
        pooling.get("include_prompt", True),
    )


def _usual_pooling(source: hub.Source, config: Config) -> str:
    """Returns the pooling that sentence-transformers gives a model that has no `modules.json`."""
    marks = "sentence_transformers", "sbert_ce_default_activation_function"
    is_marked = any(config.given.get(mark) for mark in marks)
    if config.head == "sequence" and (is_marked or config.label_count == 1):
        raise InputError(
            f"{source} is a cross-encoder ({config.class_name}), which scores pairs of texts and "
            "gives no embeddings; load it with jn.text.Regressor.load, or choose a "
            "sentence-transformers model"
        )
    template = hub.read_optional(source, "tokenizer_config.json").get("chat_template")
    if template or hub.fetch_optional(source, "chat_template.jinja", rare=True):
        raise InputError(
            f"{source} has a chat_template and no modules.json, so sentence-transformers would "
            "put each text in a chat, and Encoder does not; to embed plain texts, delete the "
            "template from a copy of the folder"
        )
    # A mirror that lists no files may deny one that the model has.
    if hub.fetch_optional(source, "1_Pooling/config.json", rare=True):
        raise InputError(
            f"{source} has a 1_Pooling/config.json, but no modules.json to say how it is used; "
            "copy the whole model, or if it comes from a mirror, try again or use another"
        )
    return "lasttoken" if config.class_name.endswith("ForCausalLM") else "mean"


def modules_in(path: Path) -> list[tuple[str, str]]:
    """Returns the kind and the folder of each module after the Transformer."""
    modules = hub.read_json(path, list)
    if len(modules) > _MOST_MODULES:
        raise ValueError(f"modules.json has {len(modules):,} modules; the limit is {_MOST_MODULES}")
    types, folders = [module["type"] for module in modules], [module["path"] for module in modules]
    kinds = [name.rpartition(".")[2] for name in types]
    is_standard = all(name.startswith("sentence_transformers.") for name in types)
    is_usual = kinds[:2] == ["Transformer", "Pooling"] and {*kinds[2:]} <= {"Dense", "Normalize"}
    if not (is_standard and is_usual and not folders[0]):
        raise InputError(
            f"{path} lists {', '.join(kinds if is_standard else types):.300}, and Encoder reads "
            "only a Transformer in the same folder, its Pooling, and then Dense and Normalize; "
            "choose another model"
        )
    for kind, module in zip(kinds, modules, strict=True):
        _MODULE.check(path, module, kind)
    for folder in folders[1:]:
        if not re.fullmatch(r"\w[\w.-]*", folder):
            raise ValueError(f"the path {folder!r} of a module is no folder beside modules.json")
    return list(zip(kinds, folders, strict=True))[1:]


def _check_transformer(source: hub.Source) -> None:
    path, settings = transformer_settings(source)
    _TRANSFORMER.check(path, settings)
    inputs = settings.get("modality_config") or _PLAIN_TEXT
    if "message" in inputs:
        raise InputError(
            f"{path} has a modality_config with 'message', which puts each text in a chat "
            "template, and Encoder does not; choose another model"
        )
    if inputs != _PLAIN_TEXT:
        raise hub.unsupported(path, "modality_config", inputs, [_PLAIN_TEXT], "Encoder")


def _dense(source: hub.Source, config: Config, folder: str, inputs: int) -> tuple[Dense, Layer]:
    path, settings = _settings(source, folder)
    own = Settings(path, _DENSE.check(path, settings), config.reader)
    if own.read_int("in_features", MOST_FEATURES, inputs) != inputs:
        raise hub.damaged(path, f"expected in_features to be {inputs}")
    function = settings.get("activation_function", "torch.nn.Tanh")
    name = function.rpartition(".")[2]
    if name not in ACTIVATIONS or not function.startswith("torch."):
        supported = [f"torch.nn.{name}" for name in ACTIVATIONS]
        raise own.unsupported("activation_function", function, supported)
    dense = Dense(
        inputs, own.read_int("out_features", MOST_FEATURES), bias=settings.get("bias", True)
    )
    return dense, Activation(ACTIVATIONS[name])


def _settings(source: hub.Source, folder: str) -> tuple[Path, dict[str, Any]]:
    return (path := hub.fetch(source, f"{folder}/config.json")), hub.read_json(path)

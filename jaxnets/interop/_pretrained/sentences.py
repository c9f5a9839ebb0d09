"""Loads a sentence-transformers model: an encoder, its pooling, and the layers after that."""

import re
from typing import Any, NamedTuple

from jaxnets import _hub
from jaxnets._errors import DAMAGE, InputError, notice
from jaxnets.checkpoint import Checkpoint
from jaxnets.interop._pretrained.config import Part
from jaxnets.interop._pretrained.load import config_of, head_of, load_encoder, truncating_tokenizer
from jaxnets.interop._pretrained.tensors import Tensors
from jaxnets.layers._activation import Activation
from jaxnets.layers._base import Layer
from jaxnets.layers._containers import Sequential
from jaxnets.layers._dense import Dense
from jaxnets.layers._normalization import UnitNorm
from jaxnets.layers._pooling import SentencePooling

# The older flags, in the order in which their vectors are joined, and the modes that they mean.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {
    "Identity": "linear",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
# Settings that change what is computed, each with the only supported value.
_ASSUMED = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "module_input_name": "sentence_embedding",
    "use_residual": False,
    "processing_kwargs": {},
}


class SentenceModel(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Any
    width: int
    whole_width: int  # the model's output width, before embeddings are truncated to `width`
    prompts: dict[str, str]
    default_prompt: str | None  # a key of `prompts`
    pools_prompt: bool  # whether the pooling includes the prompt's tokens


def load_sentence_model(source: _hub.Source, max_length: int | None) -> SentenceModel:
    try:
        return _load(source, max_length)
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(
            f"the sentence-transformers files of {source} are damaged ({type(error).__name__}: "
            f"{error}); download or copy them again"
        ) from error


def _load(source: _hub.Source, max_length: int | None) -> SentenceModel:
    config = config_of(source, "Encoder")
    # sentence-transformers saves encoders without a head, so a headless model probably has a
    # modules.json. For such a model, assuming offline that there is none could give wrong vectors.
    path = _optional(source, "modules.json", insist=head_of(config) == "none")
    modules = _hub.read_json(path, list) if path else []
    general = _settings(source, "config_sentence_transformers.json") if modules else {}
    encoder_settings = _settings(source, "sentence_bert_config.json") if modules else {}
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    is_standard = all(module["type"].startswith("sentence_transformers.") for module in modules)
    has_usual_order = kinds[:2] == ["Transformer", "Pooling"] and {*kinds[2:]} <= {
        "Dense",
        "Normalize",
    }
    if modules and not (is_standard and has_usual_order and not modules[0]["path"]):
        raise InputError(
            f"{path} lists {', '.join(kinds)}, and Encoder reads only a Transformer in the same "
            "folder, its Pooling, and then Dense and Normalize; choose another model"
        )

    if max_length is None and encoder_settings.get("max_seq_length"):
        max_length = min(encoder_settings["max_seq_length"], config.max_length)
    tokenizer = truncating_tokenizer(source, config, max_length)
    if encoder_settings.get("do_lower_case"):
        from tokenizers import normalizers

        steps = filter(None, [normalizers.Lowercase(), tokenizer.normalizer])
        tokenizer.normalizer = normalizers.Sequence(list(steps))

    pooling = _module_settings(source, modules[1]) if modules else {}
    modes = pooling.get("pooling_mode") or [m for f, m in _POOLING_FLAGS.items() if pooling.get(f)]
    pool = SentencePooling((modes,) if isinstance(modes, str) else tuple(modes or ["mean"]))
    head: list[tuple[Layer, Any]] = [(pool, {})]
    width = config.features * len(pool.modes)
    for kind, module in zip(kinds[2:], modules[2:], strict=True):
        if kind == "Normalize":
            head.append((UnitNorm(), {}))
            continue
        settings = _module_settings(source, module)
        dense = Dense(width, settings["out_features"], bias=settings.get("bias", True))
        name = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if name not in _ACTIVATIONS:
            raise InputError(
                f"{source} has a Dense with the activation {name}; choose another model"
            )
        (weights,) = Tensors(source, subfolder=f"{module['path']}/").fill([Part(dense, "linear")])
        head += [(dense, weights), (Activation(_ACTIVATIONS[name]), {})]
        width = dense.outputs

    encoder: Any = load_encoder(source, config)
    model = Sequential(*encoder.model.layers, *(layer for layer, _ in head))
    params = [*encoder.params.values(), *(params for _, params in head)]
    return SentenceModel(
        Checkpoint(model, dict(zip(model._listed, params, strict=True))),
        tokenizer,
        min(width, general.get("truncate_dim") or width),
        width,
        {name: text or "" for name, text in (general.get("prompts") or {}).items()},
        general.get("default_prompt_name"),
        pooling.get("include_prompt", True),
    )


def _optional(source: _hub.Source, filename: str, insist: bool = False) -> Any:
    """Fetches a file, or returns None if the model does not have it.

    If the file is not cached and downloads are off, this raises when `insist` is set, and otherwise
    prints a notice and returns None.
    """
    try:
        return _hub.fetch(source, filename)
    except _hub.NoSuchFile:
        return None
    except _hub.NotInSnapshot:
        if insist:
            raise
        notice(f"{source}'s {filename} is not cached and downloads are off; assuming it has none.")
        return None


def _settings(source: _hub.Source, filename: str) -> dict[str, Any]:
    return _checked(path) if (path := _optional(source, filename)) else {}


def _module_settings(source: _hub.Source, module: dict[str, Any]) -> dict[str, Any]:
    if not re.fullmatch(r"\w[\w.-]*", folder := module["path"]):
        raise ValueError(f"the path {folder!r} of a module is no folder beside modules.json")
    return _checked(_hub.fetch(source, f"{folder}/config.json"))


def _checked(path: Any) -> dict[str, Any]:
    settings = _hub.read_json(path)
    for name, assumed in _ASSUMED.items():
        if settings.get(name) and settings[name] != assumed:
            raise InputError(
                f"{path} has {name} {settings[name]!r}, which Encoder does not model; "
                "choose another model"
            )
    return settings

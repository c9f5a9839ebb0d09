"""Writes the pooling and the layers after it as sentence-transformers' modules."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets._pretrained import hub
from jaxnets._pretrained.matching import Match, Step
from jaxnets._pretrained.sentences import ACTIVATIONS, POOLING_FLAGS, modules_in
from jaxnets._pretrained.tensors import write_tensors
from jaxnets._pretrained.tokenizer.truncation import transformer_settings
from jaxnets.layers._activation import Activation
from jaxnets.layers._base import Params
from jaxnets.layers._dense import Dense
from jaxnets.layers._normalization import UnitNorm
from jaxnets.layers._pooling import FirstStep, GlobalAvgPool1D, SentencePooling

_MODES = {FirstStep(): ("cls",), GlobalAvgPool1D(): ("mean",)}
_FUNCTIONS = {Activation(ours): f"torch.nn.{theirs}" for theirs, ours in ACTIVATIONS.items()}


def are_modules(like: hub.Source, tail: list[Step]) -> bool:
    """Whether these layers, which follow the encoder, make a sentence-transformers model.

    Our usual pooling counts only if `like` is such a model. Elsewhere it begins a head.
    """
    layers = [step.layer for step in tail]
    is_pooling = type(layers[0]) is SentencePooling or (
        layers[0] in list(_MODES) and _list_of(like)
    )
    return bool(is_pooling) and all(
        type(layer) in (Dense, UnitNorm) or (type(before) is Dense and layer in list(_FUNCTIONS))
        for before, layer in itertools.pairwise(layers)
    )


def _list_of(like: hub.Source) -> Path | None:
    return hub.fetch_optional(like, "modules.json", rare=True)


def write_modules(folder: Path, found: Match, params: Params, like: hub.Source) -> None:
    """Writes the modules that the model has. A bare encoder gets those of `like`, if it has any."""
    if found.head != "none":
        return
    old = modules_in(path) if (path := _list_of(like)) else []
    if old:
        hub.copy(like, "config_sentence_transformers.json", folder)
        if name := transformer_settings(like)[0].name:
            hub.copy(like, name, folder)
    if found.tail:
        pooling = hub.read_optional(like, f"{old[0][1]}/config.json") if old else {}
        _write_own(folder, found, params, pooling.get("include_prompt", True))
    elif old:
        hub.copy(like, "modules.json", folder)
        for (_, own), name in itertools.product(old, ("config.json", "model.safetensors")):
            hub.copy(like, f"{own}/{name}", folder)


def _write_own(folder: Path, found: Match, params: Params, pools_prompt: bool) -> None:
    listed: list[dict[str, Any]] = []

    def add(kind: str) -> Path:
        i = len(listed)
        path = f"{i}_{kind}" if i else ""
        listed.append(
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        )
        (folder / path).mkdir(exist_ok=True)
        return folder / path

    add("Transformer")
    first, *rest = found.tail
    modes = _MODES.get(first.layer) or first.layer.modes
    pooling: Any = {flag: mode in modes for flag, mode in POOLING_FLAGS.items()}
    if modes != tuple(mode for mode in POOLING_FLAGS.values() if mode in modes):
        pooling = {"pooling_mode": modes}  # the older flags cannot give this order
    pooling |= {
        "word_embedding_dimension": found.config.body.features,
        "include_prompt": pools_prompt,
    }
    hub.write_json(add("Pooling") / "config.json", pooling)
    for step, after in itertools.pairwise([*rest, Step(None)]):
        if type(dense := step.layer) is UnitNorm:
            add("Normalize")
        elif type(dense) is Dense:
            settings: dict[str, Any] = {
                "in_features": dense.inputs,
                "out_features": dense.outputs,
                "bias": dense.bias,
            }
            settings["activation_function"] = _FUNCTIONS.get(after.layer, "torch.nn.Identity")
            hub.write_json((own := add("Dense")) / "config.json", settings)
            names = ("weight", "bias")[: 1 + dense.bias]
            arrays = {f"linear.{name}": np.float32(step.array(params, name)).T for name in names}
            write_tensors(own / "model.safetensors", arrays)
    hub.write_json(folder / "modules.json", listed)

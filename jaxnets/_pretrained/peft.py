"""Reads and writes LoRA adapters in the format of Hugging Face's PEFT. See docs/lora.md.

PEFT adapts a module, and one module may hold several of our layers, such as a fused query, key and
value. On reading, each gets the whole first factor and its own columns of the second. On writing,
their first factors are stacked, and their second ones make a block diagonal.
"""

import collections
import dataclasses
import functools
import itertools
import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnets._errors import InputError
from jaxnets._io import PathLike
from jaxnets._pretrained import hub
from jaxnets._pretrained.config import Config, checked_config
from jaxnets._pretrained.load import config_of, untied_if_different
from jaxnets._pretrained.matching import Match, Place, match
from jaxnets._pretrained.models import ARCHITECTURES
from jaxnets._pretrained.names import Entry, Module
from jaxnets._pretrained.settings import Settings
from jaxnets._pretrained.tensors import Tensors, listed, read_header, tensor_in, write_tensors
from jaxnets._transforms.lora import adapted, load_own_lora, with_arrays, with_factors
from jaxnets._transforms.lora_base import base_arrays, changed_arrays
from jaxnets._trees import by_path
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._base import Layer, Params, State
from jaxnets.layers._checks import check_model
from jaxnets.layers._dense import Dense
from jaxnets.layers._embedding import Embedding
from jaxnets.layers._int8 import Int8Dense, Int8Embedding
from jaxnets.layers._language import LanguageModel
from jaxnets.layers._lora import LoRA

CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_HEAD = "lm_head.weight"
_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}
# The tensors in the file say which modules are adapted or saved, so those settings are not read.
_SETTINGS = hub.Known(
    "r lora_alpha lora_dropout rank_pattern alpha_pattern use_rslora init_lora_weights",
    "base_model_name_or_path revision task_type auto_mapping inference_mode *_version bias",
    "target_modules exclude_modules modules_to_save layers_to_transform layers_pattern",
    "fan_in_fan_out megatron_core qalora_group_size runtime_config eva_config ensure_weight_tying",
    assumed={"peft_type": "LORA"},
)
# Other ways to start, such as "pissa", also change the base model's weights.
_PLAIN_STARTS = True, "gaussian", "eva", "orthogonal"


def _module_of(found: Match, entry: Entry, is_renamed: bool = True) -> Any:
    """Returns the module that holds an array, as PEFT names it, or None if it is no whole one."""
    if not isinstance(module := entry.source, Module):
        return None
    module = module._replace(name=found.config.full_name(module.name, found.head))
    for old, new in found.config.architecture.renamed.items() if is_renamed else ():
        if old in module.name and isinstance(new, str):
            module = module._replace(name=module.name.replace(old, new))
        elif old in module.name:
            module = Module(module.name.replace(old, new[module.number]))
    return module


# Writing


def write(folder: Path, found: Match, given: Checkpoint, like: Tensors, labels: Any) -> None:
    """Writes the adapters, and any other module that is not as it is in the base model, `like`."""
    groups = collections.defaultdict[str, list[tuple[Module, Place]]](list)
    for place in found.places():
        module = _module_of(found, place.entry)
        if module and place.name == "weight" and isinstance(place.step.layer, LoRA):
            groups[module.name].append((module, place))
    tensors, whole = _changed_modules(found, given, like, set(groups))
    ranks, alphas, dropouts = {}, {}, list[float]()
    for name, group in groups.items():
        layers: list[LoRA] = [place.step.layer for _, place in group]
        scale = max((layer.alpha / layer.rank for layer in layers), key=abs) or 1.0
        tensors |= zip(
            [f"{name}.lora_A.weight", f"{name}.lora_B.weight"],
            _factors(group, given, scale),
            strict=True,
        )
        ranks[name] = sum(layer.rank for layer in layers)
        alphas[name] = scale * ranks[name]
        dropouts += (layer.dropout for layer in layers)
    rank, alpha = (statistics.mode(own.values()) for own in (ranks, alphas))
    base, revision = hub.name_and_revision(like.source)
    settings = {
        "peft_type": "LORA",
        "task_type": _TASKS.get(found.head),
        "auto_mapping": {"base_model_class": found.class_name, "parent_library": "transformers"},
        "inference_mode": True,
        "base_model_name_or_path": base,
        "revision": revision,
        "target_modules": list(groups),
        "modules_to_save": whole or None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
        "lora_dropout": max(dropouts),
        "fan_in_fan_out": any(module.is_in_out for own in groups.values() for module, _ in own),
    }
    metadata = {"id2label": json.dumps(labels)} if labels else {}
    write_tensors(folder / _WEIGHTS, {_PREFIX + name: a for name, a in tensors.items()}, metadata)
    hub.write_json(folder / CONFIG, settings)


def _factors(group: list[tuple[Module, Place]], given: Checkpoint, scale: float) -> Any:
    """Returns a module's two factors, `(rank, inputs)` and `(outputs, rank)`, for this `scale`."""
    firsts, seconds = [], []
    for module, place in group:
        layer, children = place.step.layer, map(place.step.child, ("lora_a", "lora_b"))
        a, b = (np.float32(child.array(given.params, "weight")) for child in children)
        own = np.zeros((module.parts, *b.T.shape), np.float32)
        own[module.number] = b.T * (layer.alpha / layer.rank / scale)
        firsts.append(a.T)
        seconds.append(np.concatenate(own))
    return np.concatenate(firsts), np.concatenate(seconds, 1)


def _changed_modules(
    found: Match, given: Checkpoint, like: Tensors, adapted: set[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Returns the tensors and the names of the modules that differ from the base model's."""
    is_changed = functools.partial(_is_changed, found, given, like)
    places, names = list(found.places()), []
    for place in filter(is_changed, places):
        module = _module_of(found, place.entry)
        is_int8 = isinstance(place.step.base.layer, Int8Dense | Int8Embedding)
        is_split = module and module.parts != _module_of(found, place.entry, False).parts
        is_tied = module and (module.copies or module.tied_to)
        if not module or module.name in adapted or is_split or is_tied or is_int8:
            raise InputError(
                f"{place.step.path} is not as it is in {like.source}, and PEFT cannot keep such a "
                "layer beside the adapters; first merge them with jn.merge_lora. A layer that is "
                "trained whole needs no adapter, so leave a new head out of the targets"
            )
        names.append(module.name)
    tensors: dict[str, np.ndarray] = {}
    for place in places:
        if (module := _module_of(found, entry := place.entry)) and module.name in names:
            name = f"{module.name}.{entry.names[0].rpartition('.')[2]}"
            tensor = tensors.setdefault(name, np.zeros(entry.stored_shape, np.float32))
            entry.write(tensor, place.array(given))
    return tensors, list(dict.fromkeys(names))


def _is_changed(found: Match, given: Checkpoint, like: Tensors, place: Place) -> bool:
    entry, base = place.entry, place.step.base
    if not (name := like.name_for(entry)) or like[name].shape != entry.stored_shape:
        return True
    if isinstance(base.layer, Int8Dense | Int8Embedding):  # its values are rounded
        arrays = base_arrays(given.params, None).items()
        own = {path: a for path, a in arrays if path.startswith(f"params/{base.path}/")}
        return bool(changed_arrays(given.model, own))
    old, array = entry.read(np.asarray(like[name])), place.array(given)
    if (row := found.folded_into(entry, like)) is not None:
        old = np.float32(old) + row
    return not np.array_equal(old.astype(array.dtype), array)


# Reading


def load_lora(
    path: PathLike,
    model: Layer,
    params: Params,
    state: State | None = None,
    *,
    check_base: bool = True,
) -> Checkpoint:
    """Returns a `Checkpoint` of the model with the adapters that were saved to `path`.

    `path` is a file that `save_lora` wrote, or a folder in PEFT's format, such as one from
    `jn.interop.save_pretrained`.

    `model` is the base model that the adapters were trained on, with either float or int8 weights.
    The new model takes and returns the same shapes. Other trained arrays that were saved with the
    adapters replace the base's.

    For a file from `save_lora`, it raises if the base's arrays differ by more than rounding from
    those that the adapters were trained with. Pass `check_base=False` to put them on another base.
    """
    check_model(model)
    base, place = Checkpoint(model, params, state or {}), Path(path).expanduser()
    if place.name in (CONFIG, _WEIGHTS) and place.with_name(CONFIG).is_file():
        return _read(place.parent, base)
    return _read(place, base) if place.is_dir() else load_own_lora(path, base, check_base)


def _read(folder: Path, base: Checkpoint) -> Checkpoint:
    settings = _settings_in(folder)
    found = match(base.model, _config_of(base.model, settings), accepts_tail=lambda tail: True)
    prefix = f"{found.config.architecture.prefix}."
    path = hub.fetch(folder, _WEIGHTS)
    header = read_header(path)
    tensors = {
        name.removeprefix(_PREFIX).removeprefix(prefix).replace(".base_layer.", "."): np.array(
            tensor_in(path, header, name), np.float32
        )
        for name in header
        if not re.search(r"\.(original_module|modules_to_save)\.", name)  # `bias="all"` adds copies
    }
    if found.head == "causal" and _unties(base.model, found, tensors):
        base = _untied(base)
        found = match(base.model, found.config.changed(tie_word_embeddings=False), lambda _: False)
    adapters, saved, unread = {}, [], set(tensors)
    for place, is_renamed in itertools.product(found.places(), (True, False)):
        entry, step = place.entry, place.step
        if not (module := _module_of(found, entry, is_renamed)):
            continue
        name = module.name.removeprefix(prefix)
        factors = [f"{name}.lora_{letter}.weight" for letter in "AB"]
        if type(step.layer) in (Dense, Int8Dense) and tensors.keys() >= {*factors}:
            two = map(tensors.__getitem__, factors)
            adapters[step.path, step.numbers] = _adapter(settings, module, step.layer, *two)
            unread -= {*factors}
        # A table that is also the head can be replaced only together with that.
        names = [f"{name}.{entry.names[0].rpartition('.')[2]}", *{_HEAD}.intersection(entry.names)]
        tensor = tensors.get(names[0], np.empty(0))
        if tensor.shape == entry.stored_shape and np.array_equal(
            tensor, tensors.get(names[-1], ())
        ):
            saved.append((place, entry.read(tensor)))
            unread -= {*names}
    if unread or not adapters:
        raise InputError(
            f"{folder} has {listed(sorted(unread)) or 'no adapter'}, which this {found.class_name} "
            "has no place for; give the model that the adapters were trained on, or merge them "
            "with peft's merge_and_unload()"
        )

    def adapt(path: str, layer: Any, params: Params, *numbers: int) -> tuple[Layer, Params]:
        if (path, numbers) not in adapters:
            raise InputError(f"{folder} adapts only some blocks of a Scan; load it with scan=False")
        new, *factors = adapters[path, numbers]
        return new, with_factors(params, [{"weight": jnp.asarray(factor)} for factor in factors])

    paths = {path for path, _ in adapters}
    new = adapted(base, paths, adapt)
    trees = {"params": new.params, "state": new.state}
    arrays = by_path(trees)
    for (_, step, is_state, name), array in saved:
        layer = f"{step.path}/base" if step.path in paths else step.path
        own = f"{'state' if is_state else 'params'}/{layer}/{name}"
        arrays[own] = jnp.asarray(arrays.get(own, array)).at[step.numbers].set(array)
    return dataclasses.replace(new, **with_arrays(trees, arrays, folder))


def _unties(model: Any, found: Match, tensors: dict[str, np.ndarray]) -> bool:
    """Whether the file changes a tied head and its table in different ways."""
    if model.head or type(model.embedding) is not Embedding:
        return False
    table = next(place.entry.names[0] for place in found.places() if _HEAD in place.entry.names)
    return "lm_head.lora_A.weight" in tensors or not np.array_equal(
        tensors.get(table, ()), tensors.get(_HEAD, ())
    )


def _untied(base: Checkpoint) -> Checkpoint:
    model: Any = base.model
    head = Dense(model.embedding.features, model.embedding.vocabulary, bias=False)
    params = {**base.params, "head": {"weight": base.params["embedding"]["table"].T}}
    return dataclasses.replace(base, model=dataclasses.replace(model, head=head), params=params)


def _settings_in(folder: Path) -> Settings:
    if not (path := hub.fetch_optional(folder, CONFIG)):
        raise InputError(
            f"{folder} has no {CONFIG}; give a folder that PEFT or save_pretrained wrote"
        )
    if not (folder / _WEIGHTS).is_file():
        raise InputError(
            f"{folder} has no {_WEIGHTS}. An adapter_model.bin is a pickle, which jaxnets never "
            "opens; save the adapters again with peft"
        )
    # Each release of PEFT adds settings, which are false or null where they are not used.
    given = hub.read_json(path)
    _SETTINGS.check(path, {name: value for name, value in given.items() if value})
    settings = Settings(path, given, "load_lora")
    if (start := given.get("init_lora_weights") or True) not in _PLAIN_STARTS:
        raise settings.unsupported("init_lora_weights", start, _PLAIN_STARTS)
    return settings


def _config_of(model: Layer, settings: Settings) -> Config:
    """A model from the loader knows its config. For any other, the adapters name their base."""
    if model._config:
        return checked_config(
            Path("config.json"), json.loads(model._config), ARCHITECTURES, "load_lora"
        )
    name, revision = (settings.given.get(a) for a in ("base_model_name_or_path", "revision"))
    try:
        config = config_of(source := hub.at_revision(str(name), revision), "load_lora")
        return (
            untied_if_different(config, Tensors(source, config))
            if isinstance(model, LanguageModel) and model.head
            else config
        )
    except InputError as error:
        raise InputError(
            f"{settings.path} names a base model that cannot be read ({error}). Or give a model "
            "as load_pretrained returns it"
        ) from None


def _adapter(settings: Settings, module: Module, layer: Any, a: Any, b: Any) -> tuple[Any, ...]:
    """Returns the `LoRA` for one layer of a module, and its factors."""
    rank = len(a) if a.ndim == 2 else 0
    if not rank or (a.shape, b.shape) != (
        (rank, layer.inputs),
        (layer.outputs * module.parts, rank),
    ):
        raise InputError(
            f"{settings.path.parent} has factors of shapes {a.shape} and {b.shape} for "
            f"{module.name}, which is {layer!r}; give the model that the adapters were trained on"
        )
    try:
        patterns = (settings.given.get("alpha_pattern") or {}).items()
        own = [alpha for name, alpha in patterns if re.fullmatch(rf"(.*\.)?({name})", module.name)]
    except (AttributeError, re.error) as error:
        raise hub.damaged(settings.path, f"alpha_pattern: {error}") from None
    settings = settings.changed(lora_alpha=own[0]) if own else settings
    alpha = settings.read_number("lora_alpha", minimum=-1e30)
    alpha *= math.sqrt(rank) if settings.read_flag("use_rslora") else 1
    new = LoRA(layer, rank, alpha, dropout=settings.read_rate("lora_dropout", 0.0))
    return new, a.T, np.split(b.T, module.parts, 1)[module.number]

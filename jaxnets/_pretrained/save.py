"""Writes a model as a folder that transformers, sentence-transformers or PEFT opens."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxnets._errors import InputError, notice
from jaxnets._io.writing import new_folder, require_vacant
from jaxnets._pretrained import hub, peft
from jaxnets._pretrained.config import CLASSIFYING, GENERATING, Config
from jaxnets._pretrained.load import config_of, untied_if_different
from jaxnets._pretrained.matching import Match, match
from jaxnets._pretrained.names import Rows
from jaxnets._pretrained.save_sentences import are_modules, write_modules
from jaxnets._pretrained.tensors import Tensors, write_tensors
from jaxnets._trees import is_float
from jaxnets.checkpoint import Checkpoint
from jaxnets.layers._int8 import Int8Dense, Int8Embedding
from jaxnets.layers._lora import LoRA

# The other forms of a tokenizer, which a model needs only if it has no tokenizer.json.
_VOCABULARIES = (
    "vocab.json",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
)

Arrays = dict[str, np.ndarray]


def save(folder: Path, given: Checkpoint, like: hub.Source, labels: Sequence[str] | None) -> None:
    require_vacant(folder)
    config = config_of(like, "save_pretrained")
    tensors = Tensors(like, config)
    config = untied_if_different(config, tensors)
    found = match(
        given.model, config, lambda tail: config.vocabulary is not None and are_modules(like, tail)
    )
    settings = _class_settings(found, config, labels)
    has_adapters = any(isinstance(step.layer, LoRA) for step in found.steps.values())
    last = peft.CONFIG if has_adapters else "config.json"  # without it, nothing opens the folder
    with new_folder(folder, last) as draft:
        _copy_companions(like, draft, found)
        write_modules(draft, found, given.params, like)
        if has_adapters:
            peft.write(draft, found, given, tensors, settings.get("id2label"))
        else:
            _write_whole(draft, found, given, tensors, settings)


def _class_settings(found: Match, config: Config, labels: Sequence[str] | None) -> dict[str, Any]:
    """Returns the changes to config.json for the model's head and classes. None deletes one."""
    is_same = found.head == config.head
    settings: dict[str, Any] = {} if is_same else {"architectures": [found.class_name]}
    count = found.config.label_count if found.head in CLASSIFYING else None
    if found.tail and labels is not None:  # a sentence model whose last module gives logits
        count = getattr(found.tail[-1].layer, "outputs", None)
    if count is None:
        if labels is not None:
            raise InputError(f"labels: a {found.class_name} has no classes; leave them out")
        return settings
    if not (is_same := is_same and count == config.label_count):
        settings["problem_type"] = None
    if labels is None and is_same:
        return settings
    names = [f"LABEL_{i}" for i in range(count)] if labels is None else list(map(str, labels))
    if isinstance(labels, str) or not len(set(names)) == len(names) == count:
        raise InputError(f"labels: expected {count} different names, got {labels!r:.80}")
    ids = {
        "id2label": dict(enumerate(names)),
        "label2id": {name: i for i, name in enumerate(names)},
    }
    return settings | ids | {"num_labels": None}


def _write_whole(
    folder: Path, found: Match, given: Checkpoint, like: Tensors, settings: dict[str, Any]
) -> None:
    config, arrays = found.config, _tensors_of(found, given, like)
    keeps_class = "architectures" not in settings
    entries = [place.entry for place in found.places()]
    # A head for masked words has its own copy of the embeddings, which training may have changed.
    tied = [entry for entry in entries if entry.stand_in]
    is_untied = any(not np.array_equal(arrays[a.names[0]], arrays[a.stand_in]) for a in tied)
    settings = settings | ({"tie_word_embeddings": False} if is_untied else {})

    written: Arrays = {}
    for entry in entries:
        names = [name for name in entry.names if name in like]
        if is_untied or not (names or entry.stand_in):
            names = list(entry.names)
        written |= dict.fromkeys(names, arrays[entry.names[0]])
    for name in like.stored:  # what the model does not use, such as a pooler, stays as it was
        if name not in written and (keeps_class or config.is_in_base(name)):
            written[name] = np.asarray(like[name])

    def stored_name(name: str) -> str:
        if keeps_class and name in like:
            return like.stored[name][0]
        return config.full_name(name, found.head)

    written, dtype = _in_stored_dtypes(written, like)
    write_tensors(folder / "model.safetensors", {stored_name(n): a for n, a in written.items()})
    old = hub.read_json(config.path)
    settings |= {name: dtype for name in ("dtype", "torch_dtype") if dtype and name in old}
    new = {k: v for k, v in (old | settings).items() if v is not None or k not in settings}
    hub.write_json(folder / "config.json", new)


def _tensors_of(found: Match, given: Checkpoint, like: Tensors) -> Arrays:
    """Returns the model's tensors in float32, each under its first name."""
    arrays: Arrays = {}
    for place in found.places():
        entry, name = place.entry, place.entry.names[0]
        if isinstance(place.step.layer, Int8Dense | Int8Embedding):
            raise InputError(
                f"{place.step.path} has int8 weights, which transformers does not read; save the "
                "model from before it was quantised"
            )
        array = np.asarray(place.array(given), np.float32)
        if name not in arrays:
            arrays[name] = np.zeros(entry.stored_shape, np.float32)
            if isinstance(entry.source, Rows) and name in like:  # we may not use all of them
                arrays[name][:] = like[name]
        if (row := found.folded_into(entry, like)) is not None:
            old = entry.read(arrays[name])  # subtracting would round the values that are unchanged
            array = np.where(old + row == array, old, array - row)
        entry.write(arrays[name], array)
    return arrays


def _in_stored_dtypes(arrays: Arrays, like: Tensors) -> tuple[Arrays, str | None]:
    """Returns the tensors in the dtypes that they came in, unless that would round any of them.

    Otherwise they are float32, and the second result is the dtype that the config must then name.
    """
    narrow = {}
    for name, array in arrays.items():
        with np.errstate(over="ignore"):
            cast = array.astype(like[name].dtype if name in like else array.dtype, copy=False)
        if cast is not array and not np.array_equal(cast.astype(array.dtype), array):
            wide = {n: np.asarray(a, np.float32) if is_float(a) else a for n, a in arrays.items()}
            return wide, "float32"
        narrow[name] = cast
    return narrow, None


def _copy_companions(like: hub.Source, folder: Path, found: Match) -> None:
    """Copies the files that prepare the model's input, and its settings for generation."""
    copy = functools.partial(hub.copy, like, folder=folder)
    if found.head in GENERATING:
        copy("generation_config.json")
    if found.config.vocabulary is None:
        copy("preprocessor_config.json")
        return
    if not (copy("tokenizer.json") or copy("vocab.txt") or any(list(map(copy, _VOCABULARIES)))):
        notice(f"{like} has no tokenizer, so the saved model has none either.")
    settings = copy("tokenizer_config.json")
    if not (settings and "added_tokens_decoder" in hub.read_json(settings)):
        copy("special_tokens_map.json")
        copy("added_tokens.json")
    copy("chat_template.jinja")

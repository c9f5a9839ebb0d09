"""Writes and reads the run folder of a classifier or a regressor. See docs/formats.md."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxnets import _runs, checkpoint
from jaxnets._errors import DAMAGE, InputError, notice
from jaxnets._io import PathLike
from jaxnets._io.checksums import is_intact
from jaxnets._pretrained import hub
from jaxnets._pretrained.hub import ON_THE_HUB
from jaxnets._runs import CHECKPOINT, DESCRIPTION, MODEL
from jaxnets._transforms.quantize import quantize
from jaxnets.layers._activation import Activation
from jaxnets.layers._base import Layer
from jaxnets.text._examples import SCORE
from jaxnets.text._holding import Holder
from jaxnets.text._hybrid import EncoderWithBag
from jaxnets.text._labels import name_of
from jaxnets.text._recipes.options import current_defaults
from jaxnets.text._tasks import OneLabel, Score, SeveralLabels, Task
from jaxnets.text._tokenizers import features, joined, ngrams, subwords
from jaxnets.text._tokenizers.pairs import PairFeaturizer
from jaxnets.training._checkpointing import saved_settings
from jaxnets.training._curve import loss_curve
from jaxnets.training._progress import Record

# Format 2 adds several labels, and 3 adds scores and pairs. A run is written in the first that can
# hold it.
FORMAT_VERSION = 3
# A name on the hub needs this prefix, so that a mistyped folder is never looked up there.
_TASKS = {"single_label_classification": OneLabel(), "multi_label_classification": SeveralLabels()}

Tokenizer = features.Features | features.Buckets | subwords.Subwords | joined.Joined


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Trained(Holder):
    """Everything that a run folder holds. `_training` describes the options and the data.

    `_pairs` says whether it reads pairs of texts, or is None if it takes either.
    """

    model: Layer = dataclasses.field(repr=True)
    classes: tuple[Any, ...]
    _tokenizer: Tokenizer = dataclasses.field(repr=False)
    history: list[Record] = dataclasses.field(repr=False)
    _training: dict[str, Any] = dataclasses.field(repr=False)
    _task: Task = dataclasses.field(repr=False)
    _pairs: bool | None = dataclasses.field(default=False, repr=False)

    @property
    def _names(self) -> tuple[str, ...]:
        """The classes as text, for reports and for what the commands print."""
        return tuple(map(name_of, self.classes))


def decision_rule(run: Trained) -> dict[str, Any] | None:
    """Returns the rule by which several labels are chosen, or None for a single-label run."""
    if not isinstance(task := run._task, SeveralLabels):
        return None
    return {"threshold": task.threshold, "at_least_one": task.at_least_one}


def _as_json(label: Any) -> Any:
    """Returns a label, or a tuple of them, as JSON. A label of any other type becomes its name."""
    if isinstance(label, tuple):
        return list(map(_as_json, label))
    label = label.item() if isinstance(label, np.generic) else label
    return label if isinstance(label, str | int | float) else name_of(label)


def _from_json(saved: Any) -> Any:
    return tuple(map(_from_json, saved)) if isinstance(saved, list) else saved


def write(folder: Path, run: Trained) -> None:
    description: dict[str, Any] = {
        "format": 1,
        "classes": run._names,
        "tokenizer": run._tokenizer.to_json(),
        "history": run.history,
        "training": run._training,
    }
    if (labels := _as_json(run.classes)) != list(run._names):
        description["labels"] = labels
    if _from_json(labels) != run.classes:
        notice(
            f"The saved classifier will give names such as {run._names[0]!r:.60} for its labels, "
            "since a run folder holds only strings, numbers, booleans and tuples of those."
        )
    if rule := decision_rule(run):
        description |= {"format": 2, "multi_label": rule}
    if run._pairs is not False:
        description["pairs"] = run._pairs
    if (is_score := isinstance(run._task, Score)) or run._pairs:
        description |= {"format": 3, "regression": is_score}
    saved = dataclasses.replace(run._checkpoint(), metadata=_runs.OF_TEXTS)
    _runs.write_model(folder, saved, loss_curve(run.history), run._tokenizer.files(), description)


def read_any(folder: PathLike, revision: str | None, int8: bool) -> Trained:
    """Reads a run folder, or a Hugging Face classifier or cross-encoder, local or on the hub."""
    if isinstance(folder, str) and folder.startswith(ON_THE_HUB):
        return _read_pretrained(hub.at_revision(folder.removeprefix(ON_THE_HUB), revision), int8)
    if revision is not None:
        raise InputError(
            f"revision is for a model on the hub, {ON_THE_HUB}OWNER/NAME; leave it out"
        )
    path = Path(folder)
    is_ours = any((path / name).is_file() for name in (DESCRIPTION, CHECKPOINT))
    is_pretrained = not is_ours and (path / "config.json").is_file()
    return _read_pretrained(path, int8) if is_pretrained else read(path, int8)


def _read_pretrained(source: hub.Source, int8: bool) -> Trained:
    from jaxnets._pretrained import load, weights
    from jaxnets._pretrained.tokenizer.truncation import truncating_tokenizer

    config = load.text_config_of(source, "Classifier")
    problem = config.given.get("problem_type") or "single_label_classification"
    if config.head != "sequence":
        raise InputError(
            f"{source} is a {config.class_name}, which names no class of a text; train a "
            f"classifier on it with `jaxnets train FILE --model bert --pretrained {source}`"
        )
    if len(config.labels) > 1 and problem not in _TASKS:
        raise InputError(
            f"{source} gives several scores, not classes; get them from jn.interop.load_pretrained"
        )
    tokenizer = subwords.Subwords(truncating_tokenizer(source, config, None))
    loaded: Any = load.load_with_head(source, config)
    # sentence-transformers records the function that a cross-encoder applies to its score.
    marks = config.given.get("sentence_transformers")
    function = marks.get("activation_fn") if isinstance(marks, dict) else None
    function = function or config.given.get("sbert_ce_default_activation_function")
    if (is_score := len(config.labels) == 1) and function:
        if (name := str(function).rpartition(".")[2]) not in ("Identity", "Sigmoid"):
            raise config.unsupported("activation_fn", function, ["Identity", "Sigmoid"])
        if name == "Sigmoid":
            layers = *loaded.model.layers, Activation("sigmoid")
            loaded = load.sequential(layers, [*loaded.params.values(), {}], config)
    return Trained(
        *weights.stored(loaded, int8),
        classes=SCORE if is_score else tuple(config.labels),
        history=[],
        _tokenizer=tokenizer,
        _training={"given": {"pretrained": str(source)}, "validation_examples": 0},
        _task=Score() if is_score else _TASKS[problem],
        _pairs=True if is_score and function else None,
    )


def read(folder: Path, int8: bool = False) -> Trained:
    path = folder / DESCRIPTION
    if not path.is_file():
        if (folder / CHECKPOINT).is_file():
            raise InputError(
                f"the run in {folder} has not finished; train again with --resume --out {folder}"
            )
        if _runs.has_other_model(folder):
            raise InputError(
                f"{folder} is not a run on texts; "
                f"for arrays, predict with {folder / MODEL} --input FILE.npy"
            )
        fault = f"has no {path.name}" if folder.is_dir() else "is not a folder"
        hint = "" if folder.is_dir() else f", or {ON_THE_HUB}OWNER/NAME for a Hugging Face model"
        raise InputError(f"{folder} {fault}; give the run folder that training wrote{hint}")
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] > FORMAT_VERSION:
            raise InputError(f"it has the newer format {saved['format']}; upgrade jaxnets")
        if not is_intact(saved):
            raise InputError(
                "it is damaged (it does not match its checksum); copy it again, or if you have "
                'edited it, remove its entry "checksum"'
            )
        tokenizer = _tokenizer(saved["tokenizer"], lambda n: _runs.read_file(folder, n, saved))
        classes, history = _from_json([*saved.get("labels", saved["classes"])]), saved["history"]
        training = dict(saved.get("training", {}))
        task: Task = Score() if saved.get("regression") else OneLabel()
        pairs = saved.get("pairs", False)
        if saved["format"] == 2 or "multi_label" in saved:
            rule = saved["multi_label"]
            task = SeveralLabels(float(rule["threshold"]), bool(rule["at_least_one"]))
    except _runs.DamagedFile:
        raise
    except InputError as error:
        raise InputError(f"cannot load {path}: {error}") from None
    except DAMAGE as error:
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"cannot load {path}: it is damaged ({reason}); copy it again") from None
    model = checkpoint.load(folder / MODEL)
    if not (_has_classes(model.params, len(classes)) and _accepts_ids(model.model, tokenizer)):
        raise InputError(f"{path} does not match the model beside it; copy the whole run again")
    if int8 and not isinstance(tokenizer, subwords.Subwords | joined.Joined):
        raise InputError("a bag model has no matrix products for int8 to speed up; leave it out")
    if int8:
        model = quantize(*model, at="encoder/*" if isinstance(tokenizer, joined.Joined) else "*")
    return Trained(
        *model,
        classes=classes,
        history=history,
        _tokenizer=tokenizer,
        _training=training,
        _task=task,
        _pairs=pairs,
    )


def defaults_for(folder: Path | None, resume: bool) -> Any:
    """Returns the `defaults` of the run to be resumed, finished or not, or else this release's."""
    given = None
    if folder and resume:
        is_finished = _runs.has_classifier(folder)
        given = read(folder)._training.get("given", {}) if is_finished else saved_settings(folder)
    return current_defaults() if given is None else given.get("defaults")


def _tokenizer(saved: dict[str, Any], file: Callable[[str], bytes]) -> Any:
    kind, version = saved["kind"], saved["version"]
    if saved == subwords.DESCRIPTION:
        return subwords.Subwords.from_text(file(_runs.SUBWORDS).decode())
    if kind == joined.KIND and version in (1, 2):
        first, second = (_tokenizer(saved[part], file) for part in ("subwords", "ngrams"))
        windows = int(saved["windows"]) if version > 1 else 1
        return joined.Joined(dataclasses.replace(first, windows=windows), second)
    if (kind, version) == (features.KIND, 1):
        return features.Buckets(saved["buckets"])
    if (kind, version) in ((features.KIND, 2), (features.KIND, 3), (features.KIND_OF_PAIRS, 3)):
        own = ngrams.Featurizer if kind == features.KIND else PairFeaturizer
        featurizer = own(int(version), version > 2 and bool(saved["letters"]))
        return features.Features.from_bytes(file(_runs.FEATURES), featurizer)
    raise InputError(f"this release has no tokenizer {kind} version {version}; upgrade jaxnets")


def _accepts_ids(model: Layer, tokenizer: Tokenizer) -> bool:
    """Returns whether the model's tables fit the ids that the tokenizer gives."""
    if isinstance(tokenizer, joined.Joined):
        return (
            isinstance(model, EncoderWithBag)
            and model.first_ngram == tokenizer.first_ngram
            and model.windows == tokenizer.subwords.windows
            and _accepts_ids(model.bag, tokenizer.features)
        )
    first, *_ = getattr(model, "layers", [None])
    # A pretrained table may have more rows than its tokenizer has ids.
    spare = getattr(first, "vocabulary", 0) - tokenizer.vocabulary
    return spare >= 0 if isinstance(tokenizer, subwords.Subwords) else spare == 0


def _has_classes(params: Any, count: int) -> bool:
    biases = [a for path, a in jax.tree.leaves_with_path(params) if "bias" in str(path[-1])]
    return [np.shape(bias) for bias in biases[-1:]] == [(count,)]

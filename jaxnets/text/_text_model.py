"""What `Classifier` and `Regressor` share: training, saving, and running on texts."""

import dataclasses
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from jaxnets import _runs
from jaxnets._devices import check_not_forked, check_precision
from jaxnets._errors import InputError, notice
from jaxnets._interrupts import interruptible
from jaxnets._io import PathLike
from jaxnets.checkpoint import Checkpoint
from jaxnets.text import _explaining, _saving, _seen
from jaxnets.text._batching.buckets import split_types, takes_types
from jaxnets.text._examples import TrainingSet
from jaxnets.text._holding import constructor
from jaxnets.text._labels import name_of
from jaxnets.text._logits import BagArrays, Logits, logits_of
from jaxnets.text._recipes.options import Fitted, Options
from jaxnets.text._tasks import Score
from jaxnets.text._texts import Text, are_pairs, as_texts
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets.training._fingerprint import differences
from jaxnets.training.distributed import is_writer

_TEXTS_AT_ONCE = 16_384  # bounds the memory that prediction needs


class TextModel(_saving.Trained):
    """A model of texts with its tokenizer. A subclass turns its logits into answers."""

    _GIVES_SCORES = False

    @classmethod
    def _options(
        cls,
        model: str,
        *,
        pretrained: PathLike | None = None,
        folder: PathLike | None = None,
        resume: bool = False,
        precision: str = "float32",
        **same: Any,
    ) -> Options:
        """Checks the keywords of `fit` that are not data."""
        has_products = check_precision(precision) == "bfloat16" and model != "bag"
        path = None if folder is None else Path(folder)
        return Options(
            model,
            pretrained=None if pretrained is None else str(pretrained),
            folder=path,
            resume=resume,
            precision=precision if has_products else None,
            saved_defaults=_saving.defaults_for(path, resume),
            **same,
        )

    @classmethod
    def _fit(cls, data: TrainingSet, options: Options, precision: str) -> Self:
        path, resume = options.folder, options.resume
        given = options.chosen() | {"classes": list(map(name_of, data.classes))}
        if path is None:
            return cls._train(data, options, given, precision)
        # Only a run with a folder can be resumed, so only its data is hashed.
        given["data"] = data.describe()
        with _runs.claim(path, resume, _runs.Holder.CLASSIFIER) if is_writer() else nullcontext():
            _runs.check_for_texts(path)
            if resume and _runs.has_classifier(path):
                fitted = cls.load(path, precision=precision)
                _runs.keep_finished(path, differences(fitted._training.get("given", {}), given))
                fitted = dataclasses.replace(fitted, classes=data.classes)
            else:
                if is_writer() and not isinstance(options.saved_defaults, dict):
                    notice(
                        "An earlier release began this run, which keeps its settings and splits. "
                        "Its probabilities get this release's more cautious calibration."
                    )
                fitted = cls._train(data, options, given, precision)
                if is_writer():
                    _saving.write(path, fitted)
            if is_writer():
                _runs.tidy(path)
        return fitted

    @classmethod
    @interruptible
    def _train(cls, data: TrainingSet, options: Options, given: Any, precision: str) -> Self:
        recipe = options.model if options.model in ("bag", "embed") else "networks"
        # Each recipe is imported only when it is used.
        train = pkgutil.resolve_name(f"jaxnets.text._recipes.{recipe}:train")
        new: Fitted = train(data, options, given)
        params, state = jax.device_put((new.model.params, new.model.state))
        training = {
            "given": given,
            "resolved": dataclasses.asdict(options.defaults) | new.resolved,
            "validation_examples": new.held_out,
            "seen": _seen.record(data.copies.keys[data.counted()], options.max_size),
        }
        return cls(
            new.model.model,
            params,
            state,
            precision,
            classes=data.classes,
            history=new.history,
            _tokenizer=new.tokenizer,
            _training=training,
            _task=new.task,
            _pairs=data.pairs,
        )

    def _texts(self, texts: Iterable[Text]) -> list[Text]:
        return as_texts(texts, self._pairs)

    def _logits(self, texts: list[Text], cuts: Cuts | None = None) -> Iterator[np.ndarray]:
        """Yields the logits of the texts in chunks, to bound the memory in use.

        A job of several calls passes its own `cuts`, to get one notice for them all.
        """
        run = self._runner()
        with nullcontext(cuts) if cuts else Cuts() as cuts:
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                logits = run(some := texts[start : start + _TEXTS_AT_ONCE], cuts)
                cuts.count(some)
                yield logits

    def _all_logits(self, texts: list[Text], cuts: Cuts | None = None) -> np.ndarray:
        if len(parts := list(self._logits(texts, cuts))) == 1:
            return parts[0]
        return np.concatenate([np.zeros((0, len(self.classes)), np.float32), *parts])

    def _runner(self) -> Logits:
        return self._prepared(self._new_runner, self._tokenizer)

    def _new_runner(self, model: Checkpoint) -> Logits:
        return logits_of(model, self._tokenizer, len(self.classes), self.precision)

    def _bag(self) -> BagArrays | None:
        """Returns the arrays of a `bag` model, or None for any other."""
        return getattr(self._runner(), "arrays", None)

    def _explain(self, text: Text, column: int) -> _explaining.Shares:
        def evidence(logits: np.ndarray) -> np.ndarray:
            return self._task.evidence(logits.astype(float), column)

        if bag := self._bag():
            return _explaining.of_bag(text, self._tokenizer.featurizer, bag, evidence)  # type: ignore[union-attr]
        return _explaining.by_removal(text, lambda texts: evidence(self._runner()(texts)))

    def encode(self, texts: Iterable[Text]) -> tuple[np.ndarray, ...]:
        """Returns int32 ids and a boolean mask for `n` texts, both `(n, length)`.

        The texts are padded to the longest. The two arrays are the inputs of `model.apply(params,
        ids, mask=mask, state=state)`. For pairs, a network that has token types also gets a third
        array, which it takes as `types=`.
        """
        with Cuts() as cuts:
            ids, mask = self._tokenizer(texts := self._texts(texts), cuts).padded()
            cuts.count(texts)
        ids, types = split_types(ids)
        has_types = (self._pairs or are_pairs(texts)) and takes_types(self.model)
        return (ids, mask, types) if has_types else (ids, mask)

    def save(self, folder: PathLike) -> None:
        """Saves the model as a run folder, whole or not at all.

        `folder` must be new or empty.
        """
        with _runs.saving(Path(folder)) as draft:
            _saving.write(draft, self)

    @constructor
    def load(
        cls,
        folder: PathLike,
        *,
        int8: bool = False,
        revision: str | None = None,
        precision: str = "float32",
    ) -> Self:
        """Loads a model saved by this or an earlier release, or one from Hugging Face.

        - `folder` is a run folder, the folder of a `transformers` model for sequence
          classification, such as a cross-encoder, or `"hf:OWNER/NAME"` for one on the hub.
        - `int8` rounds the weights as `jn.quantize` does, which is faster on a CPU. A
          `"bag"` model refuses it.
        - `revision` is a branch, tag or commit on the hub.
        - `precision` is that of the matrix products, as for `Predictor`.
        """
        check_not_forked()
        found = _saving.read_any(folder, revision, int8)
        if isinstance(found._task, Score) != cls._GIVES_SCORES:
            gives, other = (
                ("classes", "Classifier") if cls._GIVES_SCORES else ("scores", "Regressor")
            )
            raise InputError(f"{folder} gives {gives}; load it with jn.text.{other}.load")
        return cls._of(found, precision)

    @classmethod
    def _of(cls, found: _saving.Trained, precision: str) -> Self:
        fields: Any = vars(found) | {"precision": precision}
        return cls(**fields)

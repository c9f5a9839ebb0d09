"""A model's answers to a batch of texts: as lines, as JSON, or as cells beside the rows."""

import abc
import argparse
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxnets._errors import InputError, notice, printable
from jaxnets.text import Classifier, Regressor
from jaxnets.text._classifier import check_limits
from jaxnets.text._texts import Text
from jaxnets.text._tokenizers.cuts import Cuts

MOST_REASONS = 5  # the pieces of a text that `--explain` shows


def _in_words(reasons: list[tuple[str, float]]) -> str:
    """The pieces are quoted, so that a spreadsheet takes none for a formula."""
    return ", ".join(f'"{piece}" {share:+.3g}' for piece, share in reasons)


class Answers(abc.ABC):
    """`columns` has the name and the type of each of the `cells`."""

    columns: dict[str, Any]
    _unsure = _total = 0  # the texts so far

    def __init__(
        self, model: Classifier | Regressor, options: argparse.Namespace, cuts: Cuts
    ) -> None:
        self._options, self._cuts, self._explainer = options, cuts, model._reasons
        self.columns |= {"explanation": str} if options.explain else {}

    @abc.abstractmethod
    def _of(self, texts: list[Text], form: str) -> tuple[Iterable[Any], list[int]]:
        """Returns each text's answer as a `"line"`, an `"object"` or `"cells"`, and its class."""

    def _explained(self, texts: list[Text], form: str) -> Iterator[tuple[Any, Any]]:
        answers, columns = self._of(texts, form)
        for text, answer, column in zip(texts, answers, columns, strict=True):
            yield answer, self._explainer(text, column)[:MOST_REASONS]

    def lines(self, texts: list[Text]) -> Iterable[str]:
        if not self._options.explain:
            return self._of(texts, "line")[0]
        pairs = self._explained(texts, "line")
        return (f"{line}\t{printable(_in_words(reasons))}" for line, reasons in pairs)

    def objects(self, texts: list[Text], rows: list[int]) -> Iterable[str]:
        if self._options.explain:
            found: Iterable[Any] = (
                own | {"explanation": [[piece, float(f"{share:.6g}")] for piece, share in reasons]}
                for own, reasons in self._explained(texts, "object")
            )
        else:
            found = self._of(texts, "object")[0]
        return (json.dumps(own | {"row": row}) for own, row in zip(found, rows, strict=True))

    def cells(self, texts: list[Text]) -> list[tuple[Any, ...]]:
        if not self._options.explain:
            return list(self._of(texts, "cells")[0])
        return [(*own, _in_words(reasons)) for own, reasons in self._explained(texts, "cells")]

    def report(self) -> None:
        if self._unsure:
            notice(f"Left {self._unsure:,} of {self._total:,} texts unlabelled, as unsure.")


class Scores(Answers):
    def __init__(self, model: Regressor, options: argparse.Namespace, cuts: Cuts) -> None:
        if (options.top, options.threshold, options.min_confidence) != (None, None, None):
            raise InputError(
                f"{options.run} gives scores; leave out --top, --threshold and --min-confidence"
            )
        self._model, self.columns = model, {"predicted": float}
        super().__init__(model, options, cuts)

    def _of(self, texts: list[Text], form: str) -> tuple[Iterable[Any], list[int]]:
        # The shortest digits that give each float32 back.
        digits = map(str, self._model._all_logits(texts, self._cuts)[:, 0])
        forms: Any = {
            "line": str,
            "cells": lambda d: (float(d),),
            "object": lambda d: {"score": float(d)},
        }
        return map(forms[form], digits), [0] * len(texts)


class Labels(Answers):
    def __init__(self, model: Classifier, options: argparse.Namespace, cuts: Cuts) -> None:
        check_limits(
            options.top, threshold=options.threshold, min_confidence=options.min_confidence
        )
        self._model, self._limits = model, (options.top, options.threshold)
        self._gives_lists = model.multi_label or self._limits != (None, None)
        self._names = model._names
        self._shown = list(map(printable, self._names))
        self.columns = {"predicted": str, "confidence": float}
        if self._gives_lists:
            self.columns |= {"predicted": (str,), "probabilities": (float,)}
        super().__init__(model, options, cuts)

    def _of(self, texts: list[Text], form: str) -> tuple[Iterable[Any], list[int]]:
        found = self._model._probabilities(texts, self._cuts)
        is_sure = self._model._is_sure(texts, found, self._options.min_confidence)
        self._unsure, self._total = self._unsure + int((~is_sure).sum()), self._total + len(texts)
        best, confidences = found.argmax(-1).tolist(), found.max(-1).astype(float)
        if self._gives_lists or form == "object":
            chosen = self._model._task.choose(found, *self._limits)
            lists = (own if sure else None for own, sure in zip(chosen, is_sure, strict=True))
            forms: Any = {"line": self._as_line, "cells": self._as_cells, "object": self._as_object}
            return map(forms[form], found.astype(float), lists), best
        names = [*self._shown, ""] if form == "line" else [*self._names, None]
        labels = [names[i] for i in np.where(is_sure, best, -1).tolist()]
        if form == "line":
            return map("{}\t{:.4f}".format, labels, confidences.tolist()), best
        return zip(labels, confidences.round(6).tolist(), strict=True), best

    def _as_line(self, row: np.ndarray, chosen: list[int] | None) -> str:
        if chosen is None:
            return f"\t{row.max():.4f}"
        return "\t".join(f"{self._shown[i]}\t{row[i]:.4f}" for i in chosen)

    def _as_cells(self, row: np.ndarray, chosen: list[int] | None) -> tuple[Any, ...]:
        confidence = round(float(row.max()), 6)
        if chosen is None:
            return None, confidence, None
        return [self._names[i] for i in chosen], confidence, row[chosen].round(6).tolist()

    def _as_object(self, row: np.ndarray, chosen: list[int] | None) -> dict[str, Any]:
        labels, confidence, _ = self._as_cells(row, chosen)
        return {
            "label": None if chosen is None else self._names[row.argmax()],
            "probability": confidence,
            **({"labels": labels} if self._gives_lists else {}),
            "probabilities": dict(zip(self._names, row.round(6).tolist(), strict=True)),
        }


def answers_of(model: Classifier | Regressor, options: argparse.Namespace, cuts: Cuts) -> Answers:
    if isinstance(model, Regressor):
        return Scores(model, options, cuts)
    return Labels(model, options, cuts)

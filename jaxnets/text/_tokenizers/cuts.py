"""Tells the user about texts that are longer than a model reads."""

from collections.abc import Sequence
from typing import Self

from jaxnets._errors import notice
from jaxnets.text._texts import Text, halves


class Cuts:
    """A context that counts the cut texts of one job, and ends with a notice if there were any.

    A tokenizer calls `add` for each text, or half of a pair, that it cuts. The job calls `count`
    after each batch, so that a repeated text counts each time, even if it was tokenised only once.
    """

    def __init__(self) -> None:
        self._in_batch, self._kept = set[Text](), ""
        self._cut = self._total = 0

    def add(self, text: Text, kept: str) -> None:
        """`kept` names the part of the text that is read, such as `"first 256 tokens"`."""
        self._in_batch.add(text)
        self._kept = kept

    def count(self, batch: Sequence[Text]) -> None:
        self._total += len(batch)
        if self._in_batch:
            cut = self._in_batch
            self._cut += sum(text in cut or not cut.isdisjoint(halves(text)) for text in batch)
            self._in_batch.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._cut and not error:
            texts = "text" if self._total == 1 else "texts"
            were, their = ("was", "its") if self._cut == 1 else ("were", "their")
            notice(
                f"{self._cut:,} of {self._total:,} {texts} {were} too long for the model, and "
                f"{were} cut to {their} {self._kept}."
            )

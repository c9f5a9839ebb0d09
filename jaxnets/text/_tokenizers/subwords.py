"""Turns texts into subword ids, with Hugging Face's `tokenizers`."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnets._errors import InputError
from jaxnets._pretrained.tokenizer.build import read_tokenizer
from jaxnets._runs import SUBWORDS
from jaxnets.text._batching.buckets import TYPE_SHIFT, Sequences
from jaxnets.text._texts import Text, are_pairs, each_half, halves
from jaxnets.text._tokenizers.cuts import Cuts
from jaxnets_kernels import usable_cores

DESCRIPTION = {"kind": "subwords", "version": 1}
_START = "[CLS]"  # so that no text is empty
_BETWEEN = "[SEP]"  # the texts of a pair
_TEXTS_A_CALL = 4096  # bounds memory, since each text's encoding takes a few kilobytes
_MOST_CHARACTERS_A_TOKEN = 32  # on average over a text; English has about 5
_MOST_TEXTS = 100_000  # to learn a vocabulary from


def _cut_and_clean(texts: Sequence[str], part: slice) -> list[str]:
    """Cuts each text to `part`, and replaces lone surrogates.

    `tokenizers` rejects lone surrogates, and would encode a whole book before truncating its ids.
    """
    parts = (text[part] for text in texts)
    return [text if text.isascii() else text.encode(errors="replace").decode() for text in parts]


def _with_types(encoding: Any) -> list[int]:
    pairs = zip(encoding.ids, encoding.type_ids, strict=True)
    return [token | bool(kind) << TYPE_SHIFT for token, kind in pairs]


def _limit_threads() -> None:
    """Applies `NPROC` to `tokenizers`, which by itself follows only affinity and CPU quotas."""
    if "NPROC" in os.environ:
        os.environ.setdefault("RAYON_NUM_THREADS", str(usable_cores()))


@dataclasses.dataclass(frozen=True)
class Subwords:
    """A `tokenizers.Tokenizer` that cuts long texts and does not pad.

    A long text gives up to `windows` sequences end to end, each with its own special tokens. All
    but the last have `max_length` tokens. A pair is one sequence, whose ids carry their types.
    """

    tokenizer: Any
    windows: int = 1

    @classmethod
    def learn(cls, texts: Sequence[Text], size: int, max_length: int) -> "Subwords":
        """Learns a lower-cased, byte-level BPE vocabulary of up to `size` tokens.

        It covers any script and, unlike WordPiece, comes out the same each time.
        """
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

        _limit_threads()
        special = [_START, _BETWEEN] if are_pairs(texts) else [_START]
        tokenizer = Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.NFKC(), normalizers.BertNormalizer(strip_accents=False)]
        )
        to_bytes = pre_tokenizers.ByteLevel(use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.BertPreTokenizer(), to_bytes]
        )
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            special_tokens=special,
            initial_alphabet=to_bytes.alphabet(),
            show_progress=False,
        )
        some = each_half(texts[:: -(-len(texts) // _MOST_TEXTS)])
        tokenizer.train_from_iterator(
            _cut_and_clean(some, slice(_MOST_CHARACTERS_A_TOKEN * max_length)), trainer
        )
        of_pair = f"{_START} $A {_BETWEEN} $B:1" if are_pairs(texts) else None
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{_START} $A", of_pair, [(token, i) for i, token in enumerate(special)]
        )
        return cls._cutting(tokenizer, max_length, are_pairs(texts))

    @classmethod
    def pretrained(cls, name: Any, max_length: int, pairs: bool = False) -> "Subwords":
        return cls._cutting(read_tokenizer(name), max_length, pairs)

    @classmethod
    def _cutting(cls, tokenizer: Any, max_length: int, pairs: bool) -> "Subwords":
        if max_length < (least := tokenizer.num_special_tokens_to_add(pairs) + 1 + pairs):
            raise InputError(f"max_length: expected at least {least} tokens, got {max_length}")
        tokenizer.enable_truncation(max_length)
        return cls(tokenizer)

    @classmethod
    def from_text(cls, saved: str) -> "Subwords":
        from tokenizers import Tokenizer

        try:
            return cls(Tokenizer.from_str(saved))
        except Exception as error:  # it raises nothing narrower
            raise ValueError(f"{SUBWORDS}: {error}") from None

    @property
    def vocabulary(self) -> int:
        return self.tokenizer.get_vocab_size()

    @property
    def max_length(self) -> int:
        return self.tokenizer.truncation["max_length"]

    def __call__(self, texts: Sequence[Text], cuts: Cuts | None = None) -> Sequences:
        _limit_threads()
        parts, lengths = [np.zeros(0, np.int32)], [0]
        for start in range(0, len(texts), _TEXTS_A_CALL):
            rows = self._ids(texts[start : start + _TEXTS_A_CALL], _MOST_CHARACTERS_A_TOKEN, cuts)
            parts.append(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
            lengths += map(len, rows)
        return Sequences(np.concatenate(parts), np.array(lengths).cumsum(), self.max_length)

    def _ids(
        self, texts: Sequence[Text], characters_a_token: int, cuts: Cuts | None
    ) -> list[list[int]]:
        """Encodes only the part of a text that should fill its windows, or more if needed."""
        longest, from_end = self.max_length, self.tokenizer.truncation["direction"] == "left"
        most, pairs = characters_a_token * longest * self.windows, are_pairs(texts)
        some = _cut_and_clean(each_half(texts), slice(-most, None) if from_end else slice(most))
        inputs = list(zip(some[::2], some[1::2], strict=True) if pairs else some)
        # The batch call wakes threads, which is not worth it for one text.
        encode = self.tokenizer.encode_batch_fast
        encodings = encode(inputs) if inputs[1:] else [self.tokenizer.encode(*some)]
        rows = list(map(_with_types, encodings)) if pairs else [one.ids for one in encodings]
        for i, text in enumerate(texts):
            later = encodings[i].overflowing if len(rows[i]) == longest else []
            for window in later[: self.windows - 1]:
                rows[i] += window.ids
            if len(later) >= self.windows:
                if cuts:
                    cuts.add(text, f"{'last' if from_end else 'first'} {len(rows[i]):,} tokens")
            elif max(map(len, halves(text))) > most:
                (rows[i],) = self._ids([text], 16 * characters_a_token, cuts)
        return rows

    def prompt_length(self, prompt: str) -> int:
        """Counts the tokens that a prompt puts before a text, with any leading special ones."""
        encoding = self.tokenizer.encode(*_cut_and_clean([prompt], slice(None)))
        return len(encoding) - sum(encoding.special_tokens_mask[-1:])

    def to_json(self) -> dict[str, Any]:
        return DESCRIPTION

    def files(self) -> dict[str, bytes]:
        return {SUBWORDS: f"{self.tokenizer.to_str()}\n".encode()}

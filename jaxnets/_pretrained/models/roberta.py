"""RoBERTa and XLM-RoBERTa: BERT with other heads, and position ids that follow the padding id."""

import dataclasses

from jaxnets._pretrained.config import Config, Part
from jaxnets._pretrained.models.bert import BERT, classifier, mlm_head, pooler


def _sequence(config: Config) -> list[Part]:
    first, *rest = pooler(config, "classifier.dense")
    dropout, scores = classifier(config, "classifier.out_proj")
    return [first, dropout, *rest, dropout, scores]


ROBERTA = dataclasses.replace(
    BERT,
    prefix="roberta",
    settings={**BERT.settings, "padding": "pad_token_id"},
    heads={
        **BERT.heads,
        "sequence": _sequence,
        "masked": lambda config: mlm_head(
            config, "gelu", "lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"
        ),
    },
)

"""The architectures, by the `model_type` of their config. Each has one file here."""

from jaxnets._pretrained.models.bert import BERT
from jaxnets._pretrained.models.distilbert import DISTILBERT
from jaxnets._pretrained.models.gpt2 import GPT2
from jaxnets._pretrained.models.llama import LLAMA, MISTRAL, QWEN2, QWEN3
from jaxnets._pretrained.models.modernbert import MODERNBERT
from jaxnets._pretrained.models.roberta import ROBERTA

ARCHITECTURES = {
    "bert": BERT,
    "distilbert": DISTILBERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "modernbert": MODERNBERT,
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
}

"""The architectures, by the `model_type` of their config. Each family has one file here."""

from jaxnets._pretrained.models.bert import BERT, ROBERTA, XLM_ROBERTA
from jaxnets._pretrained.models.dinov2 import DINOV2
from jaxnets._pretrained.models.distilbert import DISTILBERT
from jaxnets._pretrained.models.gpt2 import GPT2
from jaxnets._pretrained.models.llama import LLAMA, MISTRAL, QWEN2, QWEN3
from jaxnets._pretrained.models.modernbert import MODERNBERT
from jaxnets._pretrained.models.mpnet import MPNET
from jaxnets._pretrained.models.resnet import RESNET
from jaxnets._pretrained.models.t5 import T5
from jaxnets._pretrained.models.vit import VIT

ARCHITECTURES = {
    "bert": BERT,
    "distilbert": DISTILBERT,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "mpnet": MPNET,
    "modernbert": MODERNBERT,
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "t5": T5,
    "vit": VIT,
    "dinov2": DINOV2,
    "resnet": RESNET,
}

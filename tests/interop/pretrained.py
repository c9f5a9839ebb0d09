"""The published models that tests read. `python -m tests.interop.pretrained` downloads them."""

import jaxnets as jn
from jaxnets._pretrained import hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ENCODERS = MINILM, "google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased"
WHOLE = CROSS_ENCODER, SST2, "FacebookAI/roberta-base"
WORDPIECES = *ENCODERS, "google-bert/bert-base-cased"
OTHER_TOKENIZERS = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"
RESNET = "timm/resnet18.a1_in1k"
DECODERS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MODERNBERT = "answerdotai/ModernBERT-base"
MPNET, T5 = "sentence-transformers/all-mpnet-base-v2", "google/flan-t5-small"
VISION = "google/vit-base-patch16-224", "facebook/dinov2-small", "microsoft/resnet-50"

if __name__ == "__main__":
    for name in dict.fromkeys(
        (*WORDPIECES, *WHOLE, *OTHER_TOKENIZERS, *DECODERS, MODERNBERT, MPNET, T5)
    ):
        jn.interop.load_tokenizer(name)  # which also has the cache list the model's files
        hub.fetch_optional(name, "vocab.txt")
        if name in (*ENCODERS, *WHOLE, *DECODERS, MODERNBERT, MPNET, T5):
            hub.fetch(name, "model.safetensors")
    for name in (*DECODERS, T5):
        hub.fetch(name, "generation_config.json")
    for name in VISION:
        jn.interop.load_image_processor(name)
        hub.fetch(name, "model.safetensors")
    for name in MINILM, MPNET:
        jn.text.Encoder.load(name)
    hub.fetch(RESNET, "model.safetensors")

"""The published models that tests read. `python -m tests.interop.pretrained` downloads them."""

from jaxnets import _hub

ENCODERS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
)
TOKENIZERS = (*ENCODERS, "google-bert/bert-base-cased")


def files(name):
    weights = ["model.safetensors"] if name in ENCODERS else []
    return ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt", *weights]


if __name__ == "__main__":
    for name in TOKENIZERS:
        for file in files(name):
            _hub.fetch(name, file)

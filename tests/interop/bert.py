"""Tiny BERT checkpoints, and what they compute, in float64 NumPy."""

import json
import math

import numpy as np
import safetensors.numpy

CONFIGS = {
    "bert": {
        "model_type": "bert",
        "vocab_size": 23,
        "max_position_embeddings": 9,
        "type_vocab_size": 3,
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.25,
        "attention_probs_dropout_prob": 0.25,
        "layer_norm_eps": 0.01,
        "position_embedding_type": "absolute",
        "pruned_heads": {},
    },
    "distilbert": {
        "model_type": "distilbert",
        "vocab_size": 23,
        "max_position_embeddings": 9,
        "dim": 8,
        "hidden_dim": 12,
        "n_heads": 2,
        "n_layers": 2,
        "activation": "gelu",
        "dropout": 0.25,
        "attention_dropout": 0.25,
    },
}
# Query, key, value, output, norm, up, down, norm.
PARTS = {
    "bert": "encoder.layer.{}. attention.self.query attention.self.key attention.self.value "
    "attention.output.dense attention.output.LayerNorm intermediate.dense output.dense "
    "output.LayerNorm",
    "distilbert": "transformer.layer.{}. attention.q_lin attention.k_lin attention.v_lin "
    "attention.out_lin sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm",
}
ACTIVATIONS = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_new": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "swish": lambda x: x / (1 + np.exp(-x)),
}


def names(kind, layer):
    prefix, *parts = PARTS[kind].split()
    return [prefix.format(layer) + part for part in parts]


def new_tensors(kind="bert", layers=2):
    tables = {"word": 23, "position": 9} | ({"token_type": 3} if kind == "bert" else {})
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, 8) for name, rows in tables.items()}
    shapes |= {"embeddings.LayerNorm.weight": (8,), "embeddings.LayerNorm.bias": (8,)}
    for layer in range(layers):
        sizes = [*[(8, 8)] * 4, (8,), (12, 8), (8, 12), (8,)]
        for name, shape in zip(names(kind, layer), sizes, strict=True):
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.default_rng(0)
    return {
        name: random.normal("orm.weight" in name, 0.4, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write(folder, tensors=None, kind="bert", **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[kind] | changes))
    safetensors.numpy.save_file(tensors or new_tensors(kind), folder / "model.safetensors")
    return folder


def hidden_states(tensors, ids, kind="bert", layers=2, activation="gelu", types=0):
    """Of one text, with no padding."""
    w = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    eps = CONFIGS[kind].get("layer_norm_eps", 1e-12)

    def dense(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["embeddings.word_embeddings.weight"][ids]
    x = x + w["embeddings.position_embeddings.weight"][: len(ids)]
    if kind == "bert":
        x = x + w["embeddings.token_type_embeddings.weight"][types]
    x = norm("embeddings.LayerNorm", x)
    for layer in range(layers):
        *projections, output, first, up, down, second = names(kind, layer)
        heads = []
        for q, k, v in zip(*(np.split(dense(name, x), 2, -1) for name in projections), strict=True):
            weights = np.exp(q @ k.T / math.sqrt(4))
            heads.append(weights / weights.sum(-1, keepdims=True) @ v)
        x = norm(first, x + dense(output, np.hstack(heads)))
        x = norm(second, x + dense(down, ACTIVATIONS[activation](dense(up, x))))
    return x


def write_tokenizer(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqr"]
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in words))
    return folder


def ids_of(text, longest=9):
    """For a text of those letters."""
    return [2, *[ord(word) - ord("a") + 5 for word in text.split()][: longest - 2], 3]


def classifier_tensors():
    random, head = np.random.default_rng(2), {"pooler.dense": 8, "classifier": 3}
    shapes = {f"{name}.weight": (rows, 8) for name, rows in head.items()}
    shapes |= {f"{name}.bias": (rows,) for name, rows in head.items()}
    return new_tensors() | {
        n: random.normal(0, 0.4, s).astype(np.float32) for n, s in shapes.items()
    }


def write_classifier(folder, **changes):
    config = {"architectures": ["BertForSequenceClassification"]}
    config["id2label"] = {"2": "maybe", "0": "no", "1": "yes"}
    stored = {"bert." * ("classifier" not in n) + n: x for n, x in classifier_tensors().items()}
    return write_tokenizer(write(folder, stored, **config | changes))


def logits(w, ids, types=0):
    first = hidden_states(w, ids, types=types)[0]
    pooled = np.tanh(w["pooler.dense.weight"] @ first + w["pooler.dense.bias"])
    return w["classifier.weight"] @ pooled + w["classifier.bias"]


def write_modules(folder, files, *kinds):
    paths = ["" if kind == "Transformer" else f"{i}_{kind}" for i, kind in enumerate(kinds)]
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in zip(paths, kinds, strict=True)
    ]
    write_tokenizer(write(folder))
    for name, content in ({"modules.json": modules, "1_Pooling/config.json": {}} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder

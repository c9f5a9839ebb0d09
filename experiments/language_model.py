"""Trains a small language model on the text of AG News, and samples from it."""

if __name__ == "__main__":
    import experiments.startup  # noqa: F401 - Ctrl-C during the imports below gives no traceback

import jax
import numpy as np
import optax
from tokenizers import ByteLevelBPETokenizer

import jaxnets as jn
from jaxnets import cli

VOCABULARY, FEATURES, CONTEXT, BATCH_SIZE = 4096, 128, 64, 32
BLOCK = jn.TransformerBlock(
    FEATURES,
    4,
    384,
    causal=True,
    rotary=True,
    kv_heads=2,
    rms_norm=True,
    gated=True,
    activation="silu",
    bias=False,
)
EMBEDDING = jn.Embedding(VOCABULARY, FEATURES, init_scale=0.05)
MODEL = jn.LanguageModel(EMBEDDING, jn.TransformerEncoder(BLOCK, 2), max_length=CONTEXT)


@cli.command
def main(arguments: list[str] | None = None) -> None:
    parser = cli.Parser("python -m experiments.language_model", description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of training (default: 1000)")
    parser.add_argument("--data", help="a folder with train.csv and test.csv")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="of the products")
    options = parser.parse_args(arguments)
    texts, tokenizer = jn.datasets.ag_news(options.data).train.texts, ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCABULARY, 1, False, special_tokens=["<end>"])  # id 0
    ids = np.concatenate([[*each.ids, 0] for each in tokenizer.encode_batch(list(texts))])
    rows = np.lib.stride_tricks.sliding_window_view(ids, CONTEXT + 1)[::CONTEXT]
    train, held = np.split(rows, [-(len(rows) // 100 + 1)])

    rate = jn.training.schedules.warmup_cosine(5e-3, options.steps, options.steps // 10)
    result = jn.fit(
        MODEL,
        (train[:, :-1], train[:, 1:]),
        validation=(held[:, :-1], held[:, 1:]),
        loss=jn.kernels.linear_cross_entropy,
        optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95)),
        key=jax.random.key(0),
        max_steps=options.steps,
        batch_size=BATCH_SIZE,
        precision=options.precision,
    )
    generator = jn.text.Generator(MODEL, result.params, {}, tokenizer, end=(0,))
    prompts = ["Stocks fell", "The champion", "Scientists"]
    for prompt, text in zip(
        prompts, generator.generate(prompts, 40, top_p=0.8, seed=0), strict=True
    ):
        print(prompt + text)


if __name__ == "__main__":
    main()

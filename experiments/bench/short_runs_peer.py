"""PyTorch's side of the benchmark of short runs. It is a script, so that it imports no JAX.

It holds out as many rows as jaxnets does, scores them after each epoch, and trains on batches of
texts sorted by length, with a fused optimiser.
"""

import json
import sys
from pathlib import Path
from typing import Any

SIZE, LENGTH = 32, 256
ENCODER, BURN_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-cased"


def burn(vocabulary: int, classes: int) -> Any:
    """Builds the `burn` preset with plain softmax; PyTorch's fused attention has no quiet one."""
    from torch import nn

    class Burn(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            block = nn.TransformerEncoderLayer(
                256, 8, 1024, 0.1, "gelu", batch_first=True, norm_first=True
            )
            block.dropout = nn.Identity()  # the preset has none after the activation
            self.encoder = nn.TransformerEncoder(
                block, 4, nn.LayerNorm(256), enable_nested_tensor=False
            )
            self.tokens, self.places = nn.Embedding(vocabulary, 256), nn.Embedding(LENGTH, 256)
            self.head = nn.Linear(256, classes)

        def forward(self, ids: Any, mask: Any) -> Any:
            x = self.tokens(ids) + self.places.weight[: ids.shape[1]]
            return self.head(self.encoder(x, src_key_padding_mask=~mask)[:, 0])

    return Burn()


def pretrained(classes: int) -> Any:
    import transformers
    from torch import nn

    class Pooled(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            settings = {"add_pooling_layer": False, "local_files_only": True}
            self.encoder = transformers.AutoModel.from_pretrained(ENCODER, **settings)
            width = self.encoder.config.hidden_size
            self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, classes))

        def forward(self, ids: Any, mask: Any) -> Any:
            sums = (self.encoder(ids, mask)[0] * mask[..., None]).sum(1)
            return self.head(sums / mask.sum(1, keepdim=True))

    return Pooled()


def main() -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    texts, labels, keywords = json.loads(Path(sys.argv[1]).read_bytes())
    is_burn, classes = "preset" in keywords, sorted(set(labels))
    file = hf_hub_download(
        BURN_TOKENS if is_burn else ENCODER, "tokenizer.json", local_files_only=True
    )
    tokenizer = Tokenizer.from_file(file)
    tokenizer.no_padding()
    tokenizer.enable_truncation(LENGTH)
    rows = [torch.tensor(encoding.ids) for encoding in tokenizer.encode_batch_fast(texts)]

    every = min(20, max(10, len(rows) // 500))  # one row in `every` is held out

    def batches(held_out: bool) -> list[Any]:
        own = [i for i in range(len(rows)) if (i % every == 0) == held_out]
        own.sort(key=lambda i: len(rows[i]))
        groups = [own[start : start + SIZE] for start in range(0, len(own), SIZE)]
        padded = (torch.nn.utils.rnn.pad_sequence([rows[i] for i in g], True) for g in groups)
        targets = (torch.tensor([classes.index(labels[i]) for i in g]) for g in groups)
        return list(zip(padded, targets, strict=True))

    torch.manual_seed(0)
    model = burn(tokenizer.get_vocab_size(), len(classes)) if is_burn else pretrained(len(classes))
    train, validation = batches(False), batches(True)
    left = keywords.get("max_steps") or keywords["epochs"] * len(train)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, left, pct_start=0.05)
    while left:
        model.train()
        for i in torch.randperm(len(train))[:left]:
            ids, targets = train[i]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(ids, ids != 0), targets).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()
            left -= 1
        model.eval()
        with torch.inference_mode():
            right = torch.cat([model(ids, ids != 0).argmax(-1) == y for ids, y in validation])
    print(right.float().mean().item())


if __name__ == "__main__":
    main()

"""Tiny random checkpoints with the outputs of transformers, for the tests that have no PyTorch.

`python -m tests.interop.recorded` writes any that are missing.
"""

import numpy as np

from tests.interop.tiny import their_output, tiny
from tests.support import FIXTURES

FOLDER = FIXTURES / "tiny_pretrained"
KINDS = {
    "mpnet": ("MPNetModel", {}),
    "vit": ("ViTForImageClassification", {}),
    "dinov2": ("Dinov2ForImageClassification", {}),
    "resnet": ("ResNetForImageClassification", {}),
    "t5": ("T5ForConditionalGeneration", {}),
}


def expected(name):
    return np.load(FOLDER / name / "expected.npy")


if __name__ == "__main__":
    for name, (kind, settings) in KINDS.items():
        if not (FOLDER / name).exists():
            np.save(
                FOLDER / name / "expected.npy", their_output(tiny(FOLDER / name, kind, settings))
            )

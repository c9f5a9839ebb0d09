"""Text classification and regression, sentence embeddings and text generation."""

from typing import TYPE_CHECKING

from jaxnets import _lazy

if TYPE_CHECKING:
    from jaxnets.text._classifier import Classifier
    from jaxnets.text._encoder import Encoder
    from jaxnets.text._generator import Generator
    from jaxnets.text._reading import read
    from jaxnets.text._regressor import Regressor
else:
    __getattr__, __dir__ = _lazy.on_first_use(
        __name__,
        Classifier="_classifier",
        Encoder="_encoder",
        Generator="_generator",
        Regressor="_regressor",
        read="_reading",
    )

__all__ = ["Classifier", "Encoder", "Generator", "Regressor", "read"]

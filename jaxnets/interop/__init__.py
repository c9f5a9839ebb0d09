"""Converts models to and from Flax, Fortran, ONNX and Hugging Face checkpoints.

Each third-party library is imported when it is first needed.
"""

from typing import TYPE_CHECKING

from jaxnets import _lazy

if TYPE_CHECKING:
    from jaxnets.interop._flax import from_flax, to_flax
    from jaxnets.interop._fortran import export_fortran, load_fortran, save_fortran
    from jaxnets.interop._onnx import export_onnx
    from jaxnets.interop._pretrained import (
        load_image_processor,
        load_pretrained,
        load_tokenizer,
        save_pretrained,
    )
else:
    __getattr__, __dir__ = _lazy.on_first_use(
        __name__,
        export_fortran="_fortran",
        export_onnx="_onnx",
        from_flax="_flax",
        load_fortran="_fortran",
        load_image_processor="_pretrained",
        load_pretrained="_pretrained",
        load_tokenizer="_pretrained",
        save_fortran="_fortran",
        save_pretrained="_pretrained",
        to_flax="_flax",
    )

__all__ = [
    "export_fortran",
    "export_onnx",
    "from_flax",
    "load_fortran",
    "load_image_processor",
    "load_pretrained",
    "load_tokenizer",
    "save_fortran",
    "save_pretrained",
    "to_flax",
]

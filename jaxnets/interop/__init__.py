"""Models to and from other libraries. Each library is imported when it is first needed."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxnets.interop._bert import load_bert
    from jaxnets.interop._flax import from_flax, to_flax
    from jaxnets.interop._fortran import load_fortran, save_fortran
    from jaxnets.interop._onnx import export_onnx

__all__ = ["export_onnx", "from_flax", "load_bert", "load_fortran", "save_fortran", "to_flax"]

_MODULES = {
    "export_onnx": "onnx",
    "from_flax": "flax",
    "load_bert": "bert",
    "load_fortran": "fortran",
    "save_fortran": "fortran",
    "to_flax": "flax",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

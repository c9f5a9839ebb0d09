"""Reads and writes Fortran libraries' model files, and exports source. See docs/fortran.md."""

from jaxnets.interop._fortran.export import export_fortran
from jaxnets.interop._fortran.load import load_fortran
from jaxnets.interop._fortran.save import save_fortran

__all__ = ["export_fortran", "load_fortran", "save_fortran"]

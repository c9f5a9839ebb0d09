"""Dense networks to and from the files of Fortran libraries. See docs/fortran.md."""

from jaxnets.interop._fortran.load import load_fortran
from jaxnets.interop._fortran.save import save_fortran

__all__ = ["load_fortran", "save_fortran"]

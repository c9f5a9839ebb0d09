"""Prints a Markdown table one row at a time, as each row is computed."""

import sys
import traceback
from collections.abc import Callable, Iterable, Sequence

import jax

Row = tuple[str, Callable[[], Sequence[str]]]  # the row's name, and a function for its other cells


def print_rows(header: Sequence[str], rows: Iterable[Row]) -> None:
    """A row that raises is shown as failed, and the process fails once the others have run."""

    def show(*cells: str) -> None:
        print("|", " | ".join(cells), "|", flush=True)

    show(*header)
    show("---", *["---:"] * (len(header) - 1))
    failed = False
    for name, find in rows:
        try:
            show(name, *find())
        except Exception as error:
            traceback.print_exc()
            reason = " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())
            show(name, f"**FAILED** {reason[:200]}")
            failed = True
    if failed:
        sys.exit(1)


def backend_of(function: Callable[..., object], *arrays: object) -> str:
    """Names the back ends whose kernels the lowered program calls."""
    text = jax.jit(function).lower(*arrays).as_text()
    marks = {"cuDNN": "cudnn", "Pallas": "@mosaic_gpu", "C++": "custom_call @jaxnets_"}
    return ", ".join(name for name, mark in marks.items() if mark in text) or "XLA"

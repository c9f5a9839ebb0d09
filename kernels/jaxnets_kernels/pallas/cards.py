"""Finds the GPU that a program is lowered for, and whether Mosaic can compile for it."""

import re
from typing import Any

import jax

Capability = tuple[int, int]
HOPPER = (9, 0)
# An abstract device has only a name.
_BY_NAME = {
    r"G?B[123]00": (10, 0),
    r"G?H(100|200|800|20)": HOPPER,
    r"L(4|40S?|20)|RTX 40\d\d": (8, 9),
    r"A(10G?|40)|RTX (30\d\d|A\d000)": (8, 6),
    r"A(100|800|30)": (8, 0),
    r"T4|RTX 20\d\d": (7, 5),
    r"V100S?": (7, 0),
}


def capability(backend: Any = None) -> Capability | None:
    """Returns the compute capability of the abstract mesh's GPU, else the client's, else Hopper.

    Returns None for a GPU whose name is unknown.
    """
    on_gpu = backend is not None and backend.platform in ("cuda", "gpu")
    device = (backend.local_devices() or backend.devices())[0] if on_gpu else None
    named = jax.sharding.get_abstract_mesh().abstract_device
    if (
        named is None
        or named.device_kind == "cpu"
        or (device and device.device_kind == named.device_kind)
    ):
        major, _, minor = getattr(device, "compute_capability", "9.0").partition(".")
        return (int(major), int(minor)) if major.isdigit() else None
    known = (
        value for name, value in _BY_NAME.items() if re.search(rf"\b({name})\b", named.device_kind)
    )
    return next(known, None)


def refusal(card: Capability | None) -> str | None:
    """Returns why Mosaic cannot target this GPU, or None. Mosaic itself would abort the process."""
    if card is None:
        return "the card is not one that it knows"
    if card < (8, 0):
        return f"it needs compute capability 8.0, and this card has {card[0]}.{card[1]}"
    if card < HOPPER and jax.__version_info__ < (0, 11, 2):
        return f"a card older than Hopper needs JAX 0.11.2 or later, and this is {jax.__version__}"
    return None

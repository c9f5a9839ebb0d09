"""`jaxnets info` prints the package versions, the devices and which back ends are available."""

import argparse
import importlib.metadata
import os
import platform
import sys

import jax

from jaxnets_kernels import diagnosis


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def info(options: argparse.Namespace) -> None:
    for package in ("jaxnets", "jax", "jaxlib", "flax", "optax", "numpy"):
        print(f"{package:8} {_version(package)}")
    print(f"python   {platform.python_version()} on {platform.system()} {platform.machine()}")
    print("devices ", ", ".join(f"{device} ({device.device_kind})" for device in jax.devices()))
    if preferred := os.environ.get("JAXNETS_BACKEND"):
        print(f"JAXNETS_BACKEND={preferred}")
    print("\nBack ends")
    failed = False
    for name, device, detail in diagnosis.survey():
        print(f"  {name:7} {'live' if device else 'not live'}: {detail}")
        if device and options.check:
            for op, error in diagnosis.errors(name, device):
                passed = error <= diagnosis.TOLERANCE
                failed |= not passed
                print(
                    f"    {op:21} {'ok' if passed else 'FAILED'}, off by {error:.0e} from float64"
                )
    print(f'\nprecision="bfloat16" {diagnosis.bfloat16_verdict()}')
    if failed:
        sys.exit(1)

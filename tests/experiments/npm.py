"""The npm packages that the digit page is built from."""

import os
from pathlib import Path

from experiments.web import runtime
from jaxnets import InputError
from tests.support import ROOT, lacking


def installed():
    folder = Path(os.environ.get("JAXNETS_TEST_NPM", ROOT / "build" / "npm")).resolve()
    try:
        return runtime.find(folder)
    except InputError:
        lacking(f"`{runtime.INSTALL.replace('FOLDER', str(folder))}`")

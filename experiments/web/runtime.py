"""Where the page gets ONNX Runtime Web."""

import json
import shutil
from pathlib import Path

from jaxnets import InputError

NAME, VERSION = "onnxruntime-web", "1.31.1"
PACKAGE = f"{NAME}@{VERSION}"
CDN = f"https://cdn.jsdelivr.net/npm/{PACKAGE}/dist"
# The smallest build, for the CPU alone. The script looks for the other file beside itself.
SCRIPT, WASM = FILES = "ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm"
INSTALL = f"npm install --prefix FOLDER {PACKAGE}"


def find(folder: Path) -> Path:
    """The package's `dist`, given the package, its `node_modules`, or the folder above that."""

    def refuse(fault: str) -> InputError:
        return InputError(f"{fault}; run `{INSTALL}` and give that FOLDER as --runtime")

    for package in folder / "node_modules" / NAME, folder / NAME, folder:
        try:
            about = json.loads((package / "package.json").read_bytes())
            name, version = about["name"], about["version"]
        except (OSError, ValueError, LookupError, TypeError):
            continue
        if name != NAME:
            continue
        if version != VERSION:
            raise refuse(f"{package} has version {version}, and the page needs {VERSION}")
        if missing := [file for file in FILES if not (package / "dist" / file).is_file()]:
            raise refuse(f"{package / 'dist'} has no {' or '.join(missing)}")
        return package / "dist"
    raise refuse(f"{folder} has no {NAME}" if folder.is_dir() else f"{folder} is not a folder")


def provide(page: Path, local: Path | None) -> str:
    """Copies the runtime into `page` if there is a local one. Returns the script's address."""
    if local is None:
        return f"{CDN}/{SCRIPT}"
    dist = find(local)
    (page / "runtime").mkdir()
    for file in FILES:
        shutil.copyfile(dist / file, page / "runtime" / file)
    return f"runtime/{SCRIPT}"

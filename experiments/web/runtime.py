"""Installs the page's runtime, jax-js, from npm, bundles it with esbuild, and tries it in Node."""

import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import platformdirs

from jaxnets import InputError
from jaxnets.cli import new_folder

STATIC = Path(__file__).parent / "static"
# All that the bundle holds is pinned, and so is the bundler.
VERSIONS = {
    "@jax-js/jax": "0.1.25",
    "@jax-js/onnx": "0.1.2",
    "@bufbuild/protobuf": "2.17.0",
    "onnx-buf": "1.20.0-1",
    "esbuild": "0.28.2",
}
PACKAGES = " ".join(f"{name}@{version}" for name, version in VERSIONS.items())
CREDITS = "jax-js and onnx-buf, under the MIT licence, and Protobuf-ES, under Apache 2.0 and BSD"
INSTALL = f"npm install --prefix FOLDER {PACKAGES}"
_PREDICT = """
import { readFileSync } from "node:fs";
const [folder, given] = process.argv.slice(1), [values, shape] = JSON.parse(given);
try {
  const script = readFileSync(`${folder}/runtime.js`, "base64");
  const runtime = await import(`data:text/javascript;base64,${script}`);
  await runtime.start();
  const run = runtime.compile(readFileSync(`${folder}/model.onnx`), shape);
  console.log(JSON.stringify([...(await run(Float32Array.from(values)))]));
} catch (error) {
  console.error(error.message);
  process.exit(1);
}
"""


def _run(what: str, *command: str | Path, **variables: str) -> str:
    try:
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, encoding="utf-8", check=False
        )
    except OSError as error:
        raise InputError(f"cannot {what}: {error}") from None
    if done.returncode:
        raise InputError(f"cannot {what}: {' '.join(done.stderr.split())[:400]}")
    return done.stdout


def _install() -> Path:
    """Returns the folder in the user's cache that has the packages, which it first fills."""
    folder = platformdirs.user_cache_path("jaxnets") / f"npm-{zlib.crc32(PACKAGES.encode()):08x}"
    if folder.exists():
        return folder
    if os.environ.get("JAXNETS_OFFLINE", "0") not in ("", "0"):
        raise InputError(
            "the page's runtime is not on this machine, and JAXNETS_OFFLINE forbids downloading "
            f"it; run `{INSTALL}` and give that FOLDER as --runtime"
        )
    if not (npm := shutil.which("npm")):
        raise InputError("the page is built with npm, which is not on the PATH; install Node.js")
    print(f"Installing the page's runtime in {folder}.", file=sys.stderr)
    with new_folder(folder) as draft:
        flags = "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", draft
        _run("install the page's runtime", npm, "install", *flags, *PACKAGES.split())
    return folder


def find(folder: Path | None) -> Path:
    """Returns the `node_modules` that is, or is in, `folder`; by default, that of the cache."""
    folder = folder or _install()
    modules = folder if folder.name == "node_modules" else folder / "node_modules"
    for name, wanted in VERSIONS.items():
        try:
            found = json.loads((modules / name / "package.json").read_bytes())["version"]
        except (OSError, ValueError, LookupError, TypeError):
            found = None
        if found != wanted:
            fault = (
                f"has {name} {found}, and the page needs {wanted}" if found else f"has no {name}"
            )
            raise InputError(
                f"{folder} {fault if folder.is_dir() else 'is not a folder'}; run `{INSTALL}` and "
                "give that FOLDER as --runtime"
            )
    return modules.resolve()


def bundle(name: str, modules: Path) -> str:
    """Returns a script of `STATIC` and all that it imports, as one minified module."""
    esbuild = shutil.which("esbuild", path=modules / ".bin") or modules / ".bin" / "esbuild"
    flags = "--bundle", "--minify", "--format=esm", "--target=es2022", "--log-level=error"
    choices = (
        *("--external:./webgl-*", "--external:./webgpu-*"),  # the back ends of jax-js for a GPU
        *(f"--alias:@jax-js/jax={STATIC / 'jax.js'}", f"--alias:jax-js={modules / '@jax-js/jax'}"),
    )
    return _run("bundle the page", esbuild, STATIC / name, *flags, *choices, NODE_PATH=str(modules))


def predict(folder: Path, image: np.ndarray) -> np.ndarray:
    """Runs the runtime and the model of a page on `image`, which has a batch of one, in Node."""
    given = json.dumps([image.ravel().tolist(), image.shape])
    command = "node", "--input-type=module", "-e", _PREDICT, folder.resolve(), given
    return np.array(json.loads(_run("run this model in the page's runtime", *command)), float)

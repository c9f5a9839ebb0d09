"""Finds the folder that holds a data set's files."""

import os
from pathlib import Path

from jaxnets._errors import InputError, notice
from jaxnets._io import PathLike
from jaxnets._io.downloads import cache_folder, fetch

# A set's files, by the names they are downloaded under, and where each may be in a folder.
Files = dict[str, list[str]]


def present(folder: Path, files: Files) -> dict[str, Path]:
    found = {
        n: [folder / p for p in places if (folder / p).is_file()] for n, places in files.items()
    }
    return {name: paths[0] for name, paths in found.items() if paths}


def locate(
    name: str, folder: PathLike | None, files: Files, sources: tuple[dict[str, str], ...]
) -> Path:
    """`folder`, or else under `$JAXNETS_DATA`, or the cache. Raises `Unavailable` if none can."""

    def lacking(folder: Path) -> str:
        found = present(folder, files)
        return " or ".join(file for file in files if file not in found)

    if folder is not None:
        given = Path(folder).expanduser()
        if missing := lacking(given):
            fault = f"has no {missing}" if given.is_dir() else "is not a folder"
            *first, last = files
            raise InputError(
                f"{given} {fault}; give the folder that holds {', '.join(first)} and {last}"
            )
        return given
    if root := os.environ.get("JAXNETS_DATA"):
        if not (missing := lacking(shared := Path(root, name).expanduser())):
            return shared
        notice(f"JAXNETS_DATA is set, but {shared} has no {missing}.")
    cache = cache_folder() / name
    if lacking(cache):
        fetch(sources, list(files), cache)
    return cache

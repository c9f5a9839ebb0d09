"""Finds the folder that holds a data set's files."""

import os
from pathlib import Path

from jaxnets._errors import InputError, notice
from jaxnets._io import PathLike
from jaxnets._io.downloads import cache_folder, fetch

# Maps the name under which each file is downloaded to the relative paths where it may be found.
Files = dict[str, list[str]]


def present(folder: Path, files: Files) -> dict[str, Path]:
    """Returns the path of each of `files` that `folder` has, by its download name."""
    found = {
        n: [folder / p for p in places if (folder / p).is_file()] for n, places in files.items()
    }
    return {name: paths[0] for name, paths in found.items() if paths}


def locate(
    name: str, folder: PathLike | None, files: Files, sources: tuple[dict[str, str], ...]
) -> Path:
    """Returns the folder that holds `files`, downloading them if need be.

    That is `folder` if it is given, or else `$JAXNETS_DATA/name`, or else the cache. Raises
    `Unavailable` if a download is needed and fails.
    """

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

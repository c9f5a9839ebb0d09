"""Public data sets: found on disk, or downloaded once into the user's cache."""

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

from jaxnets import _download
from jaxnets._errors import InputError, notice
from jaxnets._files import PathLike
from jaxnets.text.reading import read_numbered_csv

__all__ = ["ag_news", "db_pedia"]

_FILES = ("train.csv", "test.csv")
_SAMPLE = Path(__file__).parent / "data" / "ag_news_sample"
_AG_NEWS_CLASSES = ("World", "Sports", "Business", "Sci/Tech")
_AG_NEWS_HOME = "https://raw.githubusercontent.com/mhjabreel/CharCnn_Keras/master/data/ag_news_csv"
_AG_NEWS_SOURCES = (
    {
        f"{_AG_NEWS_HOME}/train.csv": "md5:b1a00f826fdfbd249f79597b59e1dc12",
        f"{_AG_NEWS_HOME}/test.csv": "md5:d52ea96a97a2d943681189a97654912d",
    },
    {
        "https://s3.amazonaws.com/fast-ai-nlp/ag_news_csv.tgz": (
            "sha256:9a8c300eabb45750237fcc669f61cb8a3448f3ef6f6098e1ce340e444f6872be"
        )
    },
)
_DB_PEDIA_CLASSES = (
    *("Company", "EducationalInstitution", "Artist", "Athlete", "OfficeHolder"),
    *("MeanOfTransportation", "Building", "NaturalPlace", "Village", "Animal", "Plant"),
    *("Album", "Film", "WrittenWork"),
)
_DB_PEDIA_HOME = "https://s3.amazonaws.com/fast-ai-nlp/dbpedia_csv.tgz"
_DB_PEDIA_SOURCES = (
    {_DB_PEDIA_HOME: "sha256:42db5221ddedddb673a4cabcc5f3a7d869714c878bcfe4ba94b29d14aa38e417"},
)


class Split(NamedTuple):
    texts: list[str]
    labels: list[str]


@dataclasses.dataclass(frozen=True)
class TextDataset:
    """`name` is `"sample"` where the bundled sample stands in for the real set."""

    name: str
    folder: Path
    classes: tuple[str, ...]
    train: Split = dataclasses.field(repr=False)
    test: Split = dataclasses.field(repr=False)


def ag_news(folder: PathLike | None = None) -> TextDataset:
    """AG News (Gulli; Zhang, Zhao and LeCun 2015), which is for non-commercial use.

    It is read from `folder` if that is given. Otherwise it is looked for in `$JAXNETS_DATA`, then
    in the user's cache, then downloaded. If all fail, a small model-written sample stands in, with
    a notice on standard error.

    Returns:
        An object with `name`, `folder`, `classes`, and `train` and `test`, each `(texts, labels)`.
    """
    try:
        found = _locate("ag_news", folder, _AG_NEWS_SOURCES)
    except _download.Unavailable as error:
        notice(
            f"AG News is not on this machine, and {error}.\n"
            "Using the bundled SAMPLE of model-written news items instead.\n"
            f"For the real set, put train.csv and test.csv from {_AG_NEWS_HOME} "
            "in a folder and pass it as --data."
        )
        found = _SAMPLE
    name = "sample" if found.resolve() == _SAMPLE.resolve() else "ag_news"
    return _read(name, found, _AG_NEWS_CLASSES)


def db_pedia(folder: PathLike | None = None) -> TextDataset:
    """DBpedia-14 (Zhang, Zhao and LeCun 2015, from DBpedia), under CC BY-SA and the GFDL.

    It is found as `ag_news` is, under the name `dbpedia_14`, but no sample stands in for it.
    """
    try:
        found = _locate("dbpedia_14", folder, _DB_PEDIA_SOURCES)
    except _download.Unavailable as error:
        raise InputError(
            f"DBpedia-14 is not on this machine, and {error}; unpack {_DB_PEDIA_HOME} and pass "
            "its folder as --data"
        ) from None
    return _read("dbpedia_14", found, _DB_PEDIA_CLASSES)


def _read(name: str, folder: Path, classes: tuple[str, ...]) -> TextDataset:
    train, test = (Split(*read_numbered_csv(folder / file, classes)) for file in _FILES)
    return TextDataset(name, folder, classes, train, test)


def _missing(folder: Path) -> str:
    return " or ".join(file for file in _FILES if not (folder / file).is_file())


def _locate(name: str, folder: PathLike | None, sources: tuple[dict[str, str], ...]) -> Path:
    if folder is not None:
        given = Path(folder).expanduser()
        if missing := _missing(given):
            fault = f"has no {missing}" if given.is_dir() else "is not a folder"
            raise InputError(f"{given} {fault}; give the folder that holds {' and '.join(_FILES)}")
        return given
    if root := os.environ.get("JAXNETS_DATA"):
        if not (missing := _missing(shared := Path(root, name).expanduser())):
            return shared
        notice(f"JAXNETS_DATA is set, but {shared} has no {missing}.")
    cache = _download.cache_folder() / name
    if _missing(cache):
        _download.fetch(sources, _FILES, cache)
    return cache

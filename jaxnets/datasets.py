"""Public data sets: found on disk, or downloaded once into the user's cache."""

import dataclasses
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxnets import _download
from jaxnets._errors import InputError, notice
from jaxnets._files import PathLike
from jaxnets._idx import read_idx
from jaxnets.text._reading.columns import Columns
from jaxnets.text._reading.examples import read_examples
from jaxnets.text._reading.options import Reading

__all__ = ["ag_news", "db_pedia", "mnist"]

# A set's files, by the names they are downloaded under, and where each may be in a folder.
_Files = dict[str, list[str]]

_CSV_FILES = {name: [name] for name in ("train.csv", "test.csv")}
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
_MNIST_SHA256 = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
_MNIST_HOME = "https://ossci-datasets.s3.amazonaws.com/mnist"
_MNIST_SOURCES = tuple(
    {f"{home}/{name}.gz": f"sha256:{digest}" for name, digest in _MNIST_SHA256.items()}
    for home in (_MNIST_HOME, "https://storage.googleapis.com/cvdf-datasets/mnist")
)
_MNIST_FILES = {
    f"{name}.gz": [
        f"{inner}{spelling}{suffix}"
        for inner in ("", "raw/", "MNIST/raw/")  # as torchvision lays them out
        for spelling in (name, name.replace("-idx", ".idx"))
        for suffix in (".gz", "")
    ]
    for name in _MNIST_SHA256
}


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


class Images(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class ImageDataset:
    name: str
    folder: Path
    classes: tuple[str, ...]
    train: Images = dataclasses.field(repr=False)
    test: Images = dataclasses.field(repr=False)


def ag_news(folder: PathLike | None = None) -> TextDataset:
    """AG News (Gulli; Zhang, Zhao and LeCun 2015), which is for non-commercial use.

    It is read from `folder` if that is given. Otherwise it is looked for in `$JAXNETS_DATA`, then
    in the user's cache, then downloaded. If all fail, a small model-written sample stands in, with
    a notice on standard error.

    Returns:
        An object with `name`, `folder`, `classes`, and `train` and `test`, each `(texts, labels)`.
    """
    try:
        found = _locate("ag_news", folder, _CSV_FILES, _AG_NEWS_SOURCES)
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
        found = _locate("dbpedia_14", folder, _CSV_FILES, _DB_PEDIA_SOURCES)
    except _download.Unavailable as error:
        raise InputError(
            f"DBpedia-14 is not on this machine, and {error}; unpack {_DB_PEDIA_HOME} and pass "
            "its folder as --data"
        ) from None
    return _read("dbpedia_14", found, _DB_PEDIA_CLASSES)


def mnist(folder: PathLike | None = None) -> ImageDataset:
    """MNIST's handwritten digits (LeCun, Cortes and Burges, from NIST's).

    It is found as `ag_news` is, under the name `mnist`, but no sample stands in for it. Its four
    IDX files may be gzipped or not, and in the folder itself or in torchvision's `MNIST/raw`.

    Returns:
        An object with `name`, `folder`, `classes`, and `train` and `test`, each `(images, labels)`:
        float32 `(n, 28, 28, 1)` from 0 for paper to 1 for ink, and int32 `(n,)`.
    """
    try:
        found = _locate("mnist", folder, _MNIST_FILES, _MNIST_SOURCES)
    except _download.Unavailable as error:
        raise InputError(
            f"MNIST is not on this machine, and {error}; put {', '.join(_MNIST_FILES)} from "
            f"{_MNIST_HOME}/ in a folder and pass it as --data"
        ) from None
    paths = list(_present(found, _MNIST_FILES).values())
    train, test = _read_digits(*paths[:2]), _read_digits(*paths[2:])
    if len(train.labels) < len(test.labels):
        raise InputError(
            f"{found} has {len(train.labels):,} training images and {len(test.labels):,} test "
            "images; see whether the train and t10k files are swapped"
        )
    return ImageDataset("mnist", found, tuple("0123456789"), train, test)


def _read_digits(images_file: Path, labels_file: Path) -> Images:
    images, labels = read_idx(images_file), read_idx(labels_file)
    if images.shape[1:] != (28, 28) or not images.size:
        fault = f"{images_file}: expected images of the shape (n, 28, 28), got {images.shape}"
    elif labels.shape != images.shape[:1]:
        fault = f"{labels_file}: expected {len(images):,} labels, got the shape {labels.shape}"
    elif labels.max() > 9:
        fault = f"{labels_file}: expected labels from 0 to 9, got {labels.max()}"
    else:
        return Images(images[..., None] / np.float32(255), labels.astype(np.int32))
    raise InputError(f"{fault}; see whether the files are swapped, or from another set")


def _read_split(path: Path, classes: tuple[str, ...]) -> Split:
    """From rows of class number (from 1), title and body."""
    found = read_examples(path, Reading(Columns([2, 3], 1), whole_rows=True), announce=False)
    names = {str(number): name for number, name in enumerate(classes, 1)}
    for label, place in found.first_places.items():
        if label not in names:
            raise InputError(
                f"{place}: expected a class from 1 to {len(classes)}, got {label!r:.40}; "
                "correct the row, or use `jaxnets train` for data of your own"
            )
    return Split(found.texts, [names[label] for label in found.labels])


def _read(name: str, folder: Path, classes: tuple[str, ...]) -> TextDataset:
    train, test = (_read_split(folder / file, classes) for file in _CSV_FILES)
    return TextDataset(name, folder, classes, train, test)


def _present(folder: Path, files: _Files) -> dict[str, Path]:
    found = {
        n: [folder / p for p in places if (folder / p).is_file()] for n, places in files.items()
    }
    return {name: paths[0] for name, paths in found.items() if paths}


def _locate(
    name: str, folder: PathLike | None, files: _Files, sources: tuple[dict[str, str], ...]
) -> Path:
    def lacking(folder: Path) -> str:
        present = _present(folder, files)
        return " or ".join(file for file in files if file not in present)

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
    cache = _download.cache_folder() / name
    if lacking(cache):
        _download.fetch(sources, list(files), cache)
    return cache

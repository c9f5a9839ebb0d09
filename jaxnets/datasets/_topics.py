"""Loads AG News and DBpedia-14, each of which comes as two CSV files."""

from pathlib import Path

from jaxnets._errors import InputError, notice
from jaxnets._io import PathLike
from jaxnets._io.downloads import Unavailable
from jaxnets.datasets._dataset import Dataset, Texts
from jaxnets.datasets._locating import locate

_CSV_FILES = {name: [name] for name in ("train.csv", "test.csv")}
_SAMPLE = Path(__file__).parent.parent / "data" / "ag_news_sample"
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


def ag_news(folder: PathLike | None = None) -> Dataset[Texts]:
    """Loads AG News (Gulli; Zhang, Zhao and LeCun 2015), which is for non-commercial use.

    `train.csv` and `test.csv` are read from `folder` if that is given. Otherwise they are looked
    for in `$JAXNETS_DATA/ag_news`, then in the user's cache, and then downloaded. If all of those
    fail, a small model-written sample stands in, with a notice on standard error, and the result's
    `name` is `"sample"`.

    Returns an object with `name`, `folder`, `classes`, `train` and `test`. Each of the last two is
    a pair `(texts, labels)` of equally long lists of strings. A label is one of the four `classes`.
    """
    try:
        found = locate("ag_news", folder, _CSV_FILES, _AG_NEWS_SOURCES)
    except Unavailable as error:
        notice(
            f"AG News is not on this machine, and {error}.\n"
            "Using the bundled SAMPLE of model-written news items instead.\n"
            f"For the real set, put train.csv and test.csv from {_AG_NEWS_HOME} "
            "in a folder and pass it as --data."
        )
        found = _SAMPLE
    name = "sample" if found.resolve() == _SAMPLE.resolve() else "ag_news"
    return _read(name, found, _AG_NEWS_CLASSES)


def db_pedia(folder: PathLike | None = None) -> Dataset[Texts]:
    """Loads DBpedia-14 (Zhang, Zhao and LeCun 2015, from DBpedia), under CC BY-SA and the GFDL.

    `train.csv` and `test.csv` are read from `folder` if that is given. Otherwise they are looked
    for in `$JAXNETS_DATA/dbpedia_14`, then in the user's cache, and then downloaded. If all of
    those fail, it raises an error.

    Returns the same kind of object as `ag_news`, with 14 `classes`.
    """
    try:
        found = locate("dbpedia_14", folder, _CSV_FILES, _DB_PEDIA_SOURCES)
    except Unavailable as error:
        raise InputError(
            f"DBpedia-14 is not on this machine, and {error}; unpack {_DB_PEDIA_HOME} and pass "
            "its folder as --data"
        ) from None
    return _read("dbpedia_14", found, _DB_PEDIA_CLASSES)


def _read_split(path: Path, classes: tuple[str, ...]) -> Texts:
    """Reads a UTF-8 CSV file whose rows have a class number (from 1), a title and a body."""
    from jaxnets.text._reading import Columns, Reading, read_examples

    how = Reading(Columns([2, 3], 1), "utf-8", whole_rows=True)
    found = read_examples(path, how, announce=False)
    names = {str(number): name for number, name in enumerate(classes, 1)}
    for label, place in found.first_places.items():
        if label not in names:
            raise InputError(
                f"{place}: expected a class from 1 to {len(classes)}, got {label!r:.40}; "
                "correct the row, or use `jaxnets train` for data of your own"
            )
    return Texts(found.texts, [names[label] for label in found.labels])


def _read(name: str, folder: Path, classes: tuple[str, ...]) -> Dataset[Texts]:
    train, test = (_read_split(folder / file, classes) for file in _CSV_FILES)
    return Dataset(name, folder, classes, train, test)

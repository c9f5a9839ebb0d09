"""`read`. It stands apart from `_reading`, so that `import jaxnets` does not load that."""

from collections.abc import Sequence

from jaxnets._files import PathLike


def read(
    path: PathLike,
    text: str | int | Sequence[str | int] | None = None,
    label: str | int | None = None,
    *,
    header: int | None = None,
    encoding: str | None = None,
) -> tuple[list[str], list[str]]:
    """The texts in a file and their labels: two lists of strings, of one length.

    It reads CSV, TSV, JSON Lines, a JSON array, fastText's format and Parquet; see docs/input.md.
    The choice of columns, and any rows without text or label, are reported on standard error.

    Args:
        path: The file, which may be gzipped.
        text: A column's name, or its number from 1; or several, to join. None to find it.
        label: Likewise, but just one.
        header: The line that names the columns, or 0 if none does. None to find it.
        encoding: For a file that is not in UTF-8, UTF-16 or Windows-1252.
    """
    from jaxnets.text._reading import Columns, Reading, read_examples

    keys = [] if text is None else [text] if isinstance(text, str | int) else list(text)
    found = read_examples(path, Reading(Columns(keys, label), encoding, header))
    return found.texts, found.labels

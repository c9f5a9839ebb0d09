"""Recognises a file's format, mostly by its content, and opens it as a table."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from jaxnets._errors import InputError, notice
from jaxnets._io import PathLike, binary
from jaxnets._io.decoding import open_text
from jaxnets._io.delimiters import ONE_COLUMN
from jaxnets._io.source import Source, choose_part, open_source, split_part
from jaxnets.text._reading import delimited, doubts, jsons, names
from jaxnets.text._reading.columns import Columns, Reading
from jaxnets.text._reading.header import SURE, take_header
from jaxnets.text._reading.table import Row, Table, add_paths, from_records, peek, to_cell

_TABLE_NAME = re.compile(r"\.(csv|tsv|tab)(\.gz)?$", re.IGNORECASE)
_JSON_NAME = re.compile(r"\.(json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
_CLUTTER = re.compile(r"(?i)(^|/)(\.|__MACOSX|thumbs\.db$|desktop\.ini$)")
# The column names of a file in which each line starts with its label.
_LABEL_FIRST = ["first word", "rest of the line"]
_WORD = re.compile(r"\s*(\S*)")
_MARK = r"__label__(?<![^\s,;|]__label__)"
_MARKED = re.compile(r"__label__(?<!\S__label__)(\S+)\s*")


def _read_lines(
    source: Source, text: TextIO, header: list[str] | None, cells: Callable[[str], list[str]]
) -> Table:
    rows = ((number, cells(line.rstrip("\r\n"))) for number, line in source.numbered(text))
    return Table(source.name, header, len(header or [0]), *peek(source, rows))


def _is_fasttext(lines: Sequence[str], named_as_table: bool) -> bool:
    marks = [_MARKED.search(line) for line in lines[:100]]
    if named_as_table:
        return bool(marks[0] and "," not in marks[0][1])
    return 2 * sum(map(bool, marks)) >= len(marks)


def _read_fasttext(source: Source, text: TextIO, lines: Sequence[str]) -> Table:
    """Reads fastText's format, in which each label starts with `__label__`.

    A label ends at a space, unless most lines end theirs at a tab, a comma or the like.
    """
    marked, half = _MARKED, len(lines) / 2
    tabbed = [m for line in lines if (m := re.match(r"(__label__\S+)( \S+){0,3}\t", line))]
    glued = [m for line in lines if (m := re.match(r"__label__[^\s,;|]+[,;|](?!__label__)", line))]
    # What precedes the tab is a label only if it repeats. Otherwise the tab is part of the text.
    most_labels = max(0.75 * len(tabbed), len({found[1] for found in tabbed}))
    if len(tabbed) > half and len({found[0] for found in tabbed}) <= most_labels:
        marked = re.compile(rf"{_MARK}([^\t]+?(?=[ ,]+__label__|\t)|\S+)[,\s]*")
    elif len(glued) > half:
        marked = re.compile(rf"{_MARK}((?:[^\s,;|]+ ){{0,3}}[^\s,;|]+(?=[,;|])|\S+)[\s,;|]*")
    elif unsure := glued or [found for found in tabbed if found[2]]:
        notice(f"warning: {source.name}: in {unsure[0][0]!r:.60}, the label ends at a space.")

    def cells(line: str) -> list[str]:
        parts = marked.split(line)
        return ["".join(parts[::2]), to_cell(list(dict.fromkeys(parts[1::2])) or None)]

    return _read_lines(source, text, [names.TEXT, names.LABEL], cells)


def _has_labels_first(lines: Sequence[str]) -> bool:
    """Returns whether each line seems to start with its label.

    The first words must repeat, and either be rare elsewhere or be codes such as `LOC:city`.
    """
    firsts, _, rests = zip(*(line.strip().partition(" ") for line in lines), strict=True)
    distinct = {word.casefold() for word in firsts}
    if 4 * len(distinct) > 3 * len(lines) or 2 * sum(map(bool, rests)) <= len(lines):
        return False
    plain = [word for word in firsts if not re.search(r'[\t,;|"]', word)]
    if sum(bool(re.search(r"\d|\w[:_]\w", word)) for word in plain) > len(lines) / 2:
        return True
    words = " ".join(rest[:500] for rest in rests).casefold().split()
    rare = sum(word in distinct for word in words) < 0.03 * len(words)
    return rare and len(plain) == len(lines) and 1 < len(distinct) <= max(len(lines) / 6, 2)


def _pair_lines(paths: Sequence[PathLike], encoding: str | None, earlier: Columns) -> Table:
    """Joins a file of texts and one of labels, line by line, without trailing blank lines."""
    columns, files = [], []
    for path in paths:
        with open_table(path, Reading(encoding=encoding, lines=True), earlier, False) as (table, _):
            columns.append([cells[0] for _, cells in table.rows])
            files.append(table.name)
    counts = [max((i + 1 for i, cell in enumerate(c) if cell.strip()), default=0) for c in columns]
    if max(counts) > min(map(len, columns)):
        raise InputError(
            f"{files[0]} has {counts[0]:,} lines and {files[1]} has {counts[1]:,}; "
            "each text needs one line, and its label the same line of the other file"
        )
    rows = [(i + 1, [column[i] for column in columns]) for i in range(max(counts))]
    return Table(files[0], [names.TEXT, names.LABEL], 2, rows[:100], rows)


def _read_folder(name: str, part: str, encoding: str | None, default_part: str) -> Table:
    """Reads a folder that has a subfolder for each class, with a file for each text."""
    folder, rows = Path(name).expanduser(), list[Row]()
    inner = sorted(p.name for p in folder.iterdir() if p.is_dir() and not _CLUTTER.match(p.name))
    splits = (folder / child for child in inner if re.search("(?i)train|test", child))
    if part or any(any(split.glob("*/*")) for split in splits):
        folder /= choose_part(name, inner, part, default_part)
    files = sorted(path.relative_to(folder) for path in folder.glob("*/**/*") if path.is_file())
    for file in (file for file in files if not _CLUTTER.search(file.as_posix())):
        with open_source(folder / file) as source, open_text(source, encoding, "text") as (text, _):
            rows.append((file, [text.read(), file.parts[0]]))
    if not rows:
        raise InputError(f"{name} is a folder; give a file, or a folder of texts for each class")
    if loose := [p.name for p in folder.iterdir() if p.is_file() and not _CLUTTER.match(p.name)]:
        notice(f"{name}: left out {len(loose):,} files in no class's folder, such as {min(loose)}.")
    return Table(name, [names.TEXT, names.LABEL], 2, rows[:100], rows, "file")


def _choose_default_part(how: Reading, earlier: Columns, labelled: bool) -> str:
    """Returns the sheet, key or subfolder to prefer: `train` for training, and otherwise `test`."""
    return "train" if labelled and (how.for_training or not earlier.text) else "test"


def _read_source(
    stack: contextlib.ExitStack, source: Source, how: Reading, earlier: Columns, labelled: bool
) -> Table:
    """Recognises the format of one file or pipe, and opens it as a table."""
    wanted = [*how.columns.names, *earlier.names]
    default_part = _choose_default_part(how, earlier, labelled)

    def with_header(table: Table) -> Table:
        if table.names is None and (table.width > 1 or table.unit == "row"):
            take_header(table, wanted, how.header)
            add_paths(table, wanted)
        return table

    if binary.PARQUET.match(source.head):
        return from_records(source, binary.parquet_rows(source), "row", wanted)
    if binary.WORKBOOK.match(source.head):
        return with_header(from_records(source, binary.sheet_rows(source, default_part), "row"))
    text, start = stack.enter_context(open_text(source, how.encoding, "CSV, JSON or .xlsx"))
    if labelled and source.ended and not start.strip():
        raise InputError(f"{source.name} is empty; it needs a row for each text and its label")
    lines = [line for line in start.split("\n") if line.strip()]
    may_have_structure = bool(lines) and not how.lines
    if may_have_structure and (_JSON_NAME.search(source.name) or jsons.START.match(start)):
        return with_header(jsons.read_json(source, text, start, wanted, default_part))
    if source.part:
        raise InputError(f"{source.name} has no sheets or keys; leave out ::{source.part}")
    if may_have_structure:
        spread = lines[:: len(lines) // 1000 + 1]  # sampled evenly, as it may be sorted by label
        named_as_table = bool(_TABLE_NAME.search(source.name))
        if _is_fasttext(lines, named_as_table):
            return _read_fasttext(source, text, spread)

        split = delimited.best_split(start, wanted, several=labelled or bool(how.pairs))
        splits_well = (
            split.evidence >= SURE or split.score > 0.5 or (split.share > 0.5 and split.coded)
        )
        is_guess = not (how.columns.text or how.columns.label or how.columns.flags or how.header)
        has_columns = split.delimiter != ONE_COLUMN and split.evidence >= SURE
        is_regular = split.share > 0.9 and len(lines) > 1
        is_regular &= named_as_table or split.delimiter == "\t"
        if is_guess and not (has_columns or is_regular):
            doubts.check_format(source.name, lines, labelled)
        asked_label_first = _LABEL_FIRST[0] in how.columns.names
        may_be_label_first = (labelled or _LABEL_FIRST[0] in wanted) and not splits_well
        if asked_label_first or (may_be_label_first and _has_labels_first(spread)):
            return _read_lines(source, text, _LABEL_FIRST, lambda s: _WORD.split(s, 1)[1:])

        expects_table = labelled or how.pairs or how.columns.text or how.header or named_as_table
        if labelled and is_guess and 0 < split.divided < 0.5 and not named_as_table:
            raise InputError(
                f"{source.name} has no column of labels: few lines have a {split.delimiter!r}; "
                "choose with --text and --label, or see --label-file and --label 'first word'"
            )
        if expects_table or split.is_table(wanted):
            table = delimited.read_delimited(source, text, start, split.delimiter, wanted, how)
            add_paths(table, wanted)
            return table
    return _read_lines(source, text, None, lambda line: [line])


@contextlib.contextmanager
def open_table(
    path: PathLike, how: Reading, earlier: Columns, labelled: bool
) -> Iterator[tuple[Table, Source | None]]:
    """Yields the table, whose rows can be read within the block, and its source if it has one.

    `earlier` has the columns that were chosen in the training file. A file that is not `labelled`
    may be plain lines.
    """
    name, part = split_part(path)
    with delimited.long_fields(), contextlib.ExitStack() as stack:
        if how.label_file is not None:
            yield _pair_lines((path, how.label_file), how.encoding, earlier), None
        elif labelled and Path(name).expanduser().is_dir():
            default_part = _choose_default_part(how, earlier, labelled)
            yield _read_folder(name, part, how.encoding, default_part), None
        else:
            source = stack.enter_context(open_source(path))
            source.records = {} if how.keeps_records else None
            yield _read_source(stack, source, how, earlier, labelled), source

"""Checks that a guessed reading is plausible. Each doubt is a question that an option settles."""

import collections
import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from jaxnets._errors import InputError
from jaxnets.text._reading import names
from jaxnets.text._reading.profiles import as_flag, describe_columns, profile
from jaxnets.text._reading.table import Table

# For each format that is no table: its files' suffixes, what nearly all of its lines match, and a
# mark that sets it apart from texts that merely start alike.
_OTHER_FORMATS = {
    "YAML": (
        "yaml|yml",
        r"\s|- |#|---|[^:\t]{1,60}:( |$)",
        r"^[^\s:][^:\n]*:( [|>][-+]?)?\n\s*[- ]|^- \{?\W?\w+\W?: |^\w+: \[|^(text|label|intent): ",
    ),
    "TOML or INI": (
        "toml|ini",
        r"""\s*(\[.*\]$|[-\w."' ]+=|[#;\]]|["'].*["'],?$)""",
        r"^\[+[^\[\]\n]+\]+$|^[-\w.]+ = ",
    ),
    "XML or a web page": ("xml|html?", r"\s*<.*>\s*$", r"</\w+>|/>"),
    "Markdown": (
        "md|markdown",
        r"#+ |\s*([-*+>]|\d+\.) |```",
        r"^#+ \S.*\n[^#]|\A([-*] ).*(\n\1.*)*\Z",
    ),
    "CoNLL with spaces between its columns": (
        "conll|iob2?|bio",
        r"\S+( \S+){0,9} (O|[BIESLU]-\S+) *$",
        r" [BI]-\S+ *$",
    ),
    "SQL": ("sql", r"(?i)insert into|\s|\(.*\)[,;]$|--|/\*|.*[(;]$", r"(?i)^insert into"),
    "Python's notation": ("py", r"\s*[\[({].*[\])}],?$|\s*[\[\]]$", r"^\s*\[?[\[({]'"),
}
_MARKUP = re.compile(r"(?i)\s*<(\?xml|!doctype html|html)")
# The verdicts that annotation tools give on a row's label, as words or as a column of 0 and 1.
_REJECTED = re.compile(r"(reject|ignore?|skipp?|discard)(ed)?|incorrect|wrong")
_NOT_REJECTED = re.compile(
    r"(accept|approve?|validate?|submitt?|complete?|confirm|annotate?)(ed)?"
    r"|correct|ok|pending|draft|default|"
)
_REJECTING_FLAG = re.compile(r"(is|was)?(rejected|skipped|discarded|ignored)|wascancell?ed")
_ACCEPTING_FLAG = re.compile(r"(is|label)*correct|label(accepted|ok|valid)")


def check_format(name: str, lines: Sequence[str], labelled: bool) -> None:
    """Raises if the file, whose first `lines` these are, is in a format that has no rows.

    It takes two signs out of three: the name, the lines and the mark. Any lines can be texts to
    predict, so without labels the name must be one of them.
    """
    lines = [line[:200] + line[200:][-200:] for line in lines[:200]]
    start = "\n".join(lines)
    for what, (suffixes, usual, mark) in _OTHER_FORMATS.items():
        is_named = bool(re.search(rf"(?i)\.({suffixes})(\.gz)?$", name))
        share = sum(bool(re.match(usual, line)) for line in lines) / len(lines)
        is_marked = bool(re.search(mark, start, re.MULTILINE))
        signs = is_named + (labelled and is_marked) + (share > (0.5 if is_named else 0.8))
        if signs >= 2 or ("xml" in suffixes and _MARKUP.match(start)):
            other = "--text and --label, or --label 'first word'," if labelled else "--lines"
            raise InputError(
                f"{name} looks like {what}; give CSV, JSON or .xlsx with a row for each text, "
                f"or pass {other} to read it as it is"
            )


def _text_options(table: Table, columns: Iterable[int]) -> str:
    return " ".join(f"--text {shlex.quote(str(table.key(i))):.60}" for i in columns)


def _conflicts(table: Table, columns: Sequence[int], labels: Sequence[int]) -> int:
    """Counts the sample's rows that agree with some other in `columns`, but not in `labels`."""
    groups = collections.defaultdict[tuple[str, ...], list[tuple[str, ...]]](list)
    for _, cells in table.sample:
        if any(label := tuple(cells[i] for i in labels)):
            groups[tuple(cells[i] for i in columns)].append(label)
    return sum(len(own) for own in groups.values() if len({*own}) > 1)


def check_unread_texts(table: Table, text: list[int], labels: list[int], unread: list[int]) -> None:
    """Raises if an `unread` column seems to be the other half of a pair of texts."""
    stems = {names.stem(table.heading(i)) for i in text} - {""}
    is_named = any(names.ends_among(table.heading(i), names.BODIES) for i in text)
    length = max(profile(table, i).length for i in text)
    for i in unread:
        other, stem = profile(table, i), names.stem(table.heading(i))
        if other.distinct < 2 or other.filled < 0.5:
            continue
        is_half = other.wordy and (stem in stems or stem in names.PAIRED)
        if other.prose and not is_named:  # chosen by length, among the columns that do not repeat
            is_half |= 3 * other.length > length or (other.repeats and other.distinct > 8)
        if not is_half and (other.prose or stem in names.HEADINGS | names.ASPECTS):
            # Equal texts have different labels, and this column tells them apart.
            alone = _conflicts(table, text, labels)
            is_half = 5 * alone > max(len(table.sample), 10 * _conflicts(table, [*text, i], labels))
        describes_label = other.repeats and labels and not _conflicts(table, labels, [i])
        if is_half and not describes_label:
            raise InputError(
                f"{table.name}: column {table.key(i)!r:.62} holds text too; read both with "
                f"{_text_options(table, sorted([*text, i]))}, or leave it out with "
                f"{_text_options(table, text)}"
            )


def _lacks(table: Table, keys: Sequence[object], what: str) -> InputError:
    return InputError(
        f"{table.name}: training took the {what} from {' + '.join(map(repr, keys)):.200}, which "
        f"this file does not match; {describe_columns(table)}; choose with --{what}"
    )


def check_other_text(
    table: Table, text: list[int], unread: list[int], trained: Sequence[object]
) -> None:
    """Raises if `text` stands in for the columns that were `trained` on, and others could too."""

    def has_text(column: int) -> bool:
        other, known = profile(table, column), names.BODIES | names.HEADINGS
        is_named = other.wordy and names.ends_among(table.heading(column), known)
        return other.distinct > 0 and (is_named or (other.prose and not other.constant))

    if len(text) > len(trained) or any(map(has_text, unread)):
        raise _lacks(table, trained, "text")


def check_other_label(table: Table, unread: list[int], trained: Sequence[object]) -> None:
    """Raises if a guess stands in for the label that was `trained` on, and another could too."""
    if any(profile(table, i).label_like for i in unread):
        raise _lacks(table, trained, "label")


def find_verdicts(table: Table, unread: Iterable[int]) -> dict[int, Callable[[str], object]]:
    """Finds the columns that accept or reject each row's label, with a test for a rejection."""
    tests: dict[int, Callable[[str], object]] = {}
    for i in unread:
        values = {cell.strip().lower() for cell in {cells[i] for _, cells in table.sample}}
        name = names.squash(table.heading(i).rpartition(".")[2])
        if _REJECTING_FLAG.fullmatch(name):
            tests[i] = as_flag
        elif _ACCEPTING_FLAG.fullmatch(name):
            tests[i] = lambda cell: cell.strip() and as_flag(cell) is False
        elif any(values) and all(
            _REJECTED.fullmatch(v) or _NOT_REJECTED.fullmatch(v) for v in values
        ):
            tests[i] = lambda cell: _REJECTED.fullmatch(cell.strip().lower())
    return tests

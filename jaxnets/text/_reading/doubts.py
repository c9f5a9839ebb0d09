"""Checks that a guessed reading is plausible. Each doubt is a question that an option settles."""

import collections
import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from jaxnets._errors import InputError
from jaxnets.text._reading import names
from jaxnets.text._reading.nested import parse
from jaxnets.text._reading.profiles import as_flag, describe_columns, profile
from jaxnets.text._reading.table import ListCell, Table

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
_FEW = 8  # a column with no more distinct values than this is likely a choice from a menu
_MARKUP = re.compile(r"(?i)\s*<(\?xml|!doctype html|html)")
_CODE = re.compile(r"""[:=] ?["'{]|^[^{]*\}|\{[^}]*$|</?\w+[^<>]*>""")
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


def _is_other_half(table: Table, column: int, text: list[int], labels: list[int]) -> bool:
    """Whether the label seems to depend on `column` too, by its name or by its content."""
    other, stem = profile(table, column), names.stem(table.heading(column))
    if other.distinct < 2 or other.filled < 0.5:
        return False
    if other.repeats and labels and not _conflicts(table, labels, [column]):
        return False  # it only describes the label
    stems = {names.stem(table.heading(i)) for i in text} - {""}
    is_a_few_terms = other.repeats and other.distinct <= _FEW and not other.prose
    if other.wordy and (stem in stems or (stem in names.PAIRED and not is_a_few_terms)):
        return True
    is_a_name = names.ends_among(table.heading(column), names.NAMED_THINGS)
    if other.prose and stem not in names.HEADINGS and not is_a_name:
        if stems & names.PAIRED and len(labels) == 1 and profile(table, labels[0]).flags:
            return True  # as in `question, answer, label`, where the label says yes or no
        # A text with no usual name was chosen by its length, among the columns that do not repeat.
        is_named = any(names.ends_among(table.heading(i), names.BODIES) for i in text)
        is_long = 3 * other.length > max(profile(table, i).length for i in text)
        if not is_named and (is_long or (other.repeats and other.distinct > _FEW)):
            return True
    if not (other.prose or stem in names.HEADINGS | names.ASPECTS):
        return False
    # Equal texts often have different labels, and this column tells most of them apart.
    alone, together = (_conflicts(table, own, labels) for own in (text, [*text, column]))
    return 5 * alone > len(table.sample) and 2 * together < alone


def check_unread_texts(table: Table, text: list[int], labels: list[int], unread: list[int]) -> None:
    """Raises if an `unread` column seems to be the other half of a pair of texts."""
    for i in unread:
        if _is_other_half(table, i, text, labels):
            both = _text_options(table, sorted([*text, i]))
            keys = (shlex.quote(str(table.key(column)))[:60] for column in sorted([*text, i]))
            as_pair = f"read the two as a pair with --pair {' '.join(keys)}, " * (len(text) == 1)
            raise InputError(
                f"{table.name}: column {table.key(i)!r:.62} holds text too; {as_pair}join them "
                f"with {both}, or leave it out with {_text_options(table, text)}"
            )


def _are_fields(texts: list[str], labels: list[str]) -> bool:
    """Whether the labels name a record's fields in turn, of which one holds the real label."""
    fields = list(dict.fromkeys(labels))
    if not 1 < (period := len(fields)) <= len(labels) / 8 or labels[period:] != labels[:-period]:
        return False
    variety = [len({*texts[i::period]}) / len(texts[i::period]) for i in range(period)]
    return min(variety) <= 0.5 and max(variety) > 0.9


def check_labels(table: Table, text: list[int], label: int) -> None:
    """Raises if what was guessed to be the labels is evidently something else."""
    rows = [cells for _, cells in table.sample if cells[label].strip()]
    texts, labels = ([cells[i] for cells in rows] for i in (text[-1], label))
    pairs = zip(texts, labels, strict=True)
    lists = [(t.items, c.items) for t, c in pairs if type(t) is ListCell and type(c) is ListCell]
    bare = [] if table.names else [cell for cell in labels if parse(cell) is cell]
    if 2 * sum(bool(_CODE.search(cell[:200])) for cell in bare) > len(labels):
        what = "pieces of code or markup"
    elif _are_fields(texts, labels) and not names.ends_among(table.heading(label), names.LABELS):
        what = "the names of a record's fields"
    elif len(lists) > 2 and all(len(words) == len(tags) for words, tags in lists):
        what = "a tag for each word"
    else:
        return
    raise InputError(
        f"{table.name}: column {table.key(label)!r:.62} seems to hold {what}, such as "
        f"{labels[0].strip()!r:.40}; give a row for each text, or if these are the labels, say so "
        f"with --label {shlex.quote(str(table.key(label))):.60}"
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

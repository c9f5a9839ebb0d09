"""Finding the header, the text and the label."""

import csv
import gzip
import unicodedata

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.text.reading.support import as_csv, columns_of, many

ROWS = many()
OTHERS = {
    "id": range(1000, 1060),
    "date": [f"2024-01-{i % 3 + 10}" for i in range(60)],
    "author": [f"Ann {chr(65 + i % 26)}{chr(97 + i // 26)}" for i in range(60)],
    "team": ["north", "south"] * 30,
    "source": ["web"] * 60,
    "heading": [f"Re: item {chr(97 + i % 26)}{chr(97 + i // 26)}" for i in range(60)],
    "reply": [f"we have looked into {text} already" for text, _ in ROWS],
    "empty": [""] * 60,
    "sparse": ["called them back about it", *[""] * 58, "closed as a duplicate"],
}
VALUES = dict(zip("TL", columns_of(ROWS), strict=True)) | OTHERS


def table(kinds, header):
    rows = zip(*(VALUES[kind] for kind in kinds.split()), strict=True)
    return as_csv(rows, header and header.split(","))


@pytest.mark.parametrize(
    ("kinds", "header"),
    [
        ("id T L team", "id,Text,Label,category"),
        ("team L author T", "priority,Ticket Category,customer,ticketDescription"),
        ("T team L", "review_text,label_text,label"),
        ("heading T L", "title,text,label"),
        ("team T L", "subject,body,intent"),
        ("id T L", "text_id,comments,sentiment"),
        ("id date author T source L empty", "nr,when,who,what happened,via,queue,notes"),
        ("L T", "v1,v2"),
        ("T L", "Anliegen,Abteilung"),
        ("T L", "What did you think of our service when you last called us?,Sentiment"),
        ("T L", "What could we do better?,Team"),
        ("T L", "text,billing"),
        ("id T L", "Ticket No.,Issue,Team"),
        ("id T L", "ID,1. Your answer,2. Team"),
        ("date T L", "Timestamp,Please tell us what we could do better.,Team"),
        ("T empty L", "Description,Tags,Type"),
        ("id date T source L", None),
        ("L T", None),
    ],
)
def test_by_name_or_by_content(kinds, header, read):
    assert read(table(kinds, header)) == columns_of(ROWS)


@pytest.mark.parametrize(
    ("kinds", "header"),
    [("T L heading", "Description,Class Index,Title"), ("L heading T", None)],
)
def test_a_title_is_joined_to_its_body(kinds, header, read):
    texts = [f"{a} {b}" for a, b in zip(OTHERS["heading"], VALUES["T"], strict=True)]
    assert read(table(kinds, header)) == (texts, VALUES["L"])


@pytest.mark.parametrize(
    ("kinds", "header", "what"),
    [
        ("T L team", "text,queue,region", "label"),
        ("T L team", "text,category,sentiment", "label"),
        ("T L id", "Description,Queue,Asset Tag", "label"),
        ("T L sparse", "Issue,Team,Comments", "text"),
        ("T L team", None, "label"),
        ("T L reply", "first,label,second", "text"),
        ("T L reply", "question,label,comment", "text"),
    ],
)
def test_where_it_is_ambiguous_the_user_chooses(kinds, header, what, read):
    names = header.split(",") if header else [1, 2, 3]
    listing = ".*".join(f"{name!r} \\(" for name in names)
    with pytest.raises(ValueError, match=f"holds the {what}.*{listing}.*--text and --label"):
        read(table(kinds, header))
    for text, label in names[:2], (1, "2"), (f" {names[0]}".upper(), names[1]):
        assert read(table(kinds, header), text=text, label=label) == columns_of(ROWS)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"text": "body"}, r"no column 'body'; its columns are 'text' \('about"),
        ({"label": 0}, "no column 0.*from 1"),
        ({"text": 1, "label": "text"}, "both the text and the label"),
        ({"label": "twin"}, "2 columns 'twin'; give a number"),
    ],
)
def test_wrong_choices(choice, message, read):
    with pytest.raises(ValueError, match=message):
        read(table("T L team id", "text,label,twin,twin"), **choice)


def test_a_sorted_file_shows_its_second_label_late(read):
    rows = many(12_000, ("a", "b"))
    assert read(as_csv([("web", *row) for row in rows], None)) == columns_of(rows)


def test_labels_that_are_known_names_make_no_header(read):
    rows = many(9, ("question", "comment", "feedback"))
    assert read(as_csv(rows, None)) == columns_of(rows)


def test_a_named_text_may_repeat(read):
    rows = [(who, *ROWS[i % 3 * 20]) for i, who in enumerate(OTHERS["author"])]
    assert read(as_csv(rows, ("Customer Name", "Message", "Category"))) == columns_of(rows)[1:]


def test_numbers_are_not_taken_for_the_text(read):
    with pytest.raises(ValueError, match="holds the text"):
        read(table("id L", "id,label"))


def test_a_first_row_with_a_rare_label_is_kept(read):
    rows = [("I want my money back", "complaint"), *ROWS]
    assert read(as_csv(rows, None)) == columns_of(rows)


def test_a_doubtful_header_is_mentioned_and_can_be_overruled(read, capsys):
    rows = [("hi", "greeting"), *ROWS]
    assert read(as_csv(rows, None)) == columns_of(ROWS)
    assert "line 1 is taken as the header; if it is a row" in capsys.readouterr().err
    assert read(as_csv(rows, None), header=0) == columns_of(rows)
    two_headings = as_csv([("Tell us what went wrong", "Team"), *ROWS], ("Q1", "Q2"))
    read(two_headings)
    assert "line 2: no other row has the label 'Team'" in capsys.readouterr().err
    assert read(two_headings, header=2) == columns_of(ROWS)
    with pytest.raises(ValueError, match="line 99 does not start a row"):
        read(two_headings, header=99)


@pytest.mark.parametrize("titles", ["Category:,All\nDescription:,Open ones\n\n", "Year,2024\n\n"])
def test_titles_that_look_like_rows_or_names(titles, read):
    assert read(titles + table("id T L", "Id,Comment,Team")) == columns_of(ROWS)


def test_a_lone_numbered_row_is_no_header(read):
    assert read("1,some words,text\n", text=[2, 3], label=1) == (["some words text"], ["1"])


def test_texts_of_one_word_or_without_spaces(read):
    for texts in (
        ["Ito", "Dubois", "Sato", "Moreau"],
        ["东京股价", "足球比赛", "银行利率", "篮球决赛"],
    ):
        rows = list(zip(texts, ["asia", "europe"] * 2, strict=True))
        assert read(as_csv([row[::-1] for row in rows], None)) == columns_of(rows)


def test_titles_above_unknown_names(read, capsys):
    assert read("Report\nAuthor,Kim\n\n" + table("T L", "Anliegen,Abteilung")) == columns_of(ROWS)
    assert "line 4 is the header; what is above it is left out" in capsys.readouterr().err


WORDS = st.sampled_from([*VALUES["T"][0].split(), "café", "NA", "Über", "text", "label"])
MARKS = st.sampled_from([" ", " ", " ", ", ", ",", "; ", ";", "\t", "\n", ' "', '" ', " | ", " 7 "])
TEXTS = st.builds(
    lambda pairs, last: "the case " + "".join(map("".join, pairs)) + last,
    st.lists(st.tuples(WORDS, MARKS), min_size=2, max_size=8),
    WORDS,
)
LABELS = st.sampled_from([("0", "1"), ("spam", "ham"), ("NA", "null"), ("Good news", "Très mal")])


@st.composite
def saved_tables(draw):
    """Rows, and a file of them as some program might save it."""
    texts, names = draw(st.lists(TEXTS, min_size=6, max_size=15, unique=True)), draw(LABELS)
    labels = [names[i % 2] for i in range(len(texts))]
    labels = draw(st.sampled_from([labels, sorted(labels)]))
    header = draw(st.sampled_from([None, ("text", "label"), (" Body", "CLASS "), ("v1", "v2")]))
    columns = list(zip(header or "ab", (texts, labels), strict=True))
    columns += [("id", range(len(texts)))] * draw(st.booleans())
    columns = draw(st.permutations(columns)) + [("", [""] * len(texts))] * draw(st.integers(0, 2))
    rows = list(zip(*(values for _, values in columns), strict=True))
    rows.insert(draw(st.integers(0, len(rows))), draw(st.sampled_from([(), [""] * len(columns)])))
    if header:
        titles = draw(st.sampled_from([[], [["All tickets"]], [["Export"], ["By", "Kim"], []]]))
        rows = [*titles, [name for name, _ in columns], *rows]
    delimiter, quoting = draw(st.sampled_from(",;\t")), draw(st.sampled_from([0, csv.QUOTE_ALL]))
    text = as_csv(rows, None, delimiter=delimiter, quoting=quoting)
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]))
    if draw(st.booleans()):
        text = unicodedata.normalize("NFD", text)
    return (texts, labels), draw(st.sampled_from([bytes, gzip.compress]))(text.encode(encoding))


PROPERTY = settings(
    max_examples=300,
    phases=[Phase.generate],  # shrinking these takes minutes
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.mark.slow
@PROPERTY
@given(saved_tables())
def test_any_way_of_saving_gives_the_rows_back(read, case):
    assert read(case[1]) == case[0]


PIECES = [*'",;\t\n\r[]{}:\0 1é', "text", "label", "a b", "__label__a ", '{"text":', "\ufeff"]


@pytest.mark.slow
@PROPERTY
@given(st.binary() | st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_any_bytes_give_rows_or_a_message(read, data):
    try:
        texts, labels = read(data)
    except ValueError as error:
        fault = error
    else:
        assert len(texts) == len(labels) > 0
        assert all(texts + labels)
        return
    assert type(fault).__name__ == "InputError"
    assert "data.csv" in str(fault)

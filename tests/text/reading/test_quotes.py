"""A quote that is part of a text joins no rows, and one that encloses a text still does."""

import pytest

from tests.text.reading.support import as_csv, columns_of, many, texts_in

SENTENCE = [("said", "O"), ('"', "O"), ("in", "O"), ("Lyon", "B-LOC"), ('"', "O"), ("Ann", "B-PER")]


def unquoted(rows, delimiter):
    return "".join(f"{delimiter.join(map(str, row))}\n" for row in rows)


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("between", ["", "\n"])
@pytest.mark.parametrize("last", [[], [('"', "O"), ("end", "O")]])
def test_a_quote_as_a_token(delimiter, between, last, read):
    data = (unquoted(SENTENCE, delimiter) + between) * 20 + unquoted(last, delimiter)
    assert read(data, "tokens", text=1, label=2) == columns_of(SENTENCE * 20 + last)


def test_a_quote_as_a_token_and_as_its_tag(read):
    rows = [(word, '"' if word == '"' else "NN", tag) for word, tag in SENTENCE]
    data = ("# sent_id = 1\n" + unquoted(rows, "\t") + "\n") * 20
    assert read(data, "tokens", text=1, label=3, header=0) == columns_of(SENTENCE * 20)


@pytest.mark.parametrize(
    ("delimiter", "order", "before"),
    [("\t", 1, 30), ("\t", -1, 30), (",", 1, 30), (",", -1, 30), ("\t", -1, 25_000)],
)
@pytest.mark.parametrize(
    "texts",
    [
        ['"It opens', "swallowed", 'it is 15"'],
        ['"It opens', 'it ends"'],
        ['"It opens', "and never closes"],
        ['"One opens', '"so does this', "plain"],
        ['"Hi" she said'],
    ],
)
def test_stray_quotes_in_texts(texts, order, delimiter, before, read):
    rows = [*many(before), *((text, "billing") for text in texts), *many(9)]
    data = unquoted([row[::order] for row in [("text", "label"), *rows]], delimiter)
    assert read(data) == columns_of(rows)


def test_a_stray_quote_among_quoted_texts(read, capsys):
    rows = [("late, again", "billing"), ("two\nlines", "outage"), *many(9)]
    data = as_csv(rows) + '"It opens,praise\n' + as_csv(rows, None)
    assert read(data) == columns_of([*rows, ('"It opens', "praise"), *rows])
    assert "1 row with a lone quote as part of the text (line 14)" in capsys.readouterr().err


def test_stray_quotes_shift_no_answers(save):
    texts = ["so it starts", '"It opens', "swallowed up", 'it is 15"', "so it ends"]
    path = save(unquoted([("id", "text"), *enumerate(texts)], ","))
    assert texts_in(path) == texts


@pytest.mark.parametrize(
    "text", ["it cost 1,500\nor more", "Dear all,\nit broke,twice\nbye", "a,b\nc,billing\nd"]
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_text_whose_lines_have_a_rows_commas_stays_whole(text, order, read):
    rows = [*many(9), (text, "billing"), *many(9)]
    assert read(as_csv([row[::order] for row in rows], None)) == columns_of(rows)

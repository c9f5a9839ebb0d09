"""Files are read in the encoding that chardet finds, or in the one that is named."""

import json

import pytest

import jaxnets as jn
from tests.text.reading.support import as_csv, columns_of, many

POLISH = "Przesyłka dotarła późno, proszę o zwrot pieniędzy"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *((name, "Посылка пришла поздно") for name in ("koi8-r", "cp1251", "cp866", "iso8859-5")),
        ("koi8-u", "Посилка прийшла пізно"),
        ("iso8859-2", POLISH),
        ("iso8859-2", "Zásilka přišla pozdě"),
        ("iso8859-7", "Το δέμα έφτασε αργά"),
        ("mac-roman", "Le colis est arrivé très tard"),
        ("mac-roman", "Größe passt nicht, bitte zurück"),
        ("cp1250", POLISH),
        ("cp1254", "ödeme sayfası çalışmıyor, teşekkürler"),
        ("gbk", "东京的股价"),
        ("shift_jis", "支払いができません。請求書が届いていません"),
        ("cp1252", "Le colis est arrivé très tard"),
        ("cp1252", "it costs £5 more"),
        ("cp1252", "„Viel Spaß“, wünscht er"),  # ß“ is valid UTF-8 too
    ],
)
def test_an_encoding_is_found_and_announced(encoding, text, read, capsys):
    assert read(as_csv([(text, "a"), ("ok", "b")]).encode(encoding))[0] == [text, "ok"]
    assert "read in the encoding" in capsys.readouterr().err


def test_the_notice_shows_a_word_as_it_was_read(read, capsys):
    read(as_csv([(POLISH, "a"), ("ok", "b")]).encode("cp1250"))
    assert "cp1250, as in 'Przesyłka'" in capsys.readouterr().err


def test_a_named_encoding_wins(read):
    data = as_csv([("la crème", "a"), ("ok", "b")]).encode("cp1252")
    assert read(data, encoding="cp1250")[0] == ["la crčme", "ok"]
    assert read(data, encoding="cp1252")[0] == ["la crème", "ok"]
    for name in "klingon", "hex":
        with pytest.raises(ValueError, match=f"in the encoding '{name}'"):
            read(data, encoding=name)


def test_named_utf8_may_have_a_byte_order_mark(read):
    assert read(json.dumps(many(6)).encode("utf-8-sig"), encoding="UTF8") == columns_of(many(6))


def test_the_first_accent_of_utf8_may_come_late(read):
    rows = [*many(30_000), ("the café’s bill", "praise")]
    assert read(as_csv(rows)) == columns_of(rows)


@pytest.mark.parametrize(
    ("written", "line"),
    [
        (as_csv, 30_002),
        (lambda rows: as_csv(rows).replace("\n", "\r"), 30_002),
        (lambda rows: json.dumps(rows, ensure_ascii=False).replace("], ", "],\r\n"), 30_001),
    ],
)
def test_a_byte_that_does_not_decode_is_named_by_its_line(written, line, read):
    rows = [*many(30_000), ("the café’s bill", "praise"), *many(500)]
    data = written(rows).encode("cp1252")
    with pytest.raises(ValueError, match=f"line {line}: not text in the .* utf-8.*--encoding"):
        read(data)
    assert read(data, encoding="cp1252") == columns_of(rows)


def test_the_file_that_does_not_decode_is_the_one_named(save):
    texts, labels = save(b"one\ncaf\xe9 two\n", "texts"), save("a\nb\n", "labels")
    with pytest.raises(ValueError, match="texts, line 2: not text"):
        jn.text.read(texts, label_file=labels, encoding="utf-8")

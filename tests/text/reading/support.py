"""Model-written tickets, and ways to save them."""

import csv
import io

import openpyxl

from jaxnets.text._reading import Columns, Reading, feed_texts

TICKETS = [
    ("The café's printer is jammed, again", "hardware"),
    ('Login says "wrong password"; it is right', "account"),
    ("NA", "null"),
    ("Screen flickers\nwhen the lid moves", "hardware"),
    ("Please reset my naïve password", "account"),
    ('A 27" monitor costs 300 € more', "matériel"),
    ("Cannot see the back\\slash key", "hardware"),
    ("null", "NA"),
]
EXPECTED = tuple(map(list, zip(*TICKETS, strict=True)))


def as_csv(rows, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows][not header :])
    return out.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def many(count=60, labels=("billing", "outage", "praise")):
    """Distinct texts, sorted by label."""
    nouns = "invoice", "server", "service", "router", "refund", "team", "cable"
    return [
        (
            f"about the {nouns[i % 7]} and {nouns[i // 7 % 7]} of client {chr(97 + i // 49 % 26)}",
            labels[i * len(labels) // count],
        )
        for i in range(count)
    ]


def columns_of(rows):
    return tuple(map(list, zip(*rows, strict=True)))


def texts_in(path, earlier=None, **options):
    """Those that prediction reads."""
    found, how = [], Reading(**options)
    feed_texts(path, lambda batch: found.extend(batch.texts), 3, how, earlier or Columns())
    return found

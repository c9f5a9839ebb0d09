"""Reads texts to predict from, in constant memory."""

from collections.abc import Callable

from jaxnets._errors import InputError, notice
from jaxnets._io import PathLike
from jaxnets.text._reading.columns import Columns, choose
from jaxnets.text._reading.examples import Tally, text_getter
from jaxnets.text._reading.formats import open_table
from jaxnets.text._reading.options import Reading

_CHARACTERS_AT_ONCE = 4 << 20


def feed_texts(
    path: PathLike,
    consume: Callable[[list[str]], None],
    most: int,
    how: Reading,
    earlier: Columns,
    verb: str = "predicted",
) -> None:
    """Calls `consume` with up to `most` texts at a time: one for every row, in order.

    It also does so whenever a pipe has no more for now, and before it raises for a bad row.
    """
    batch, characters = list[str](), 0

    def flush() -> None:
        nonlocal batch, characters
        texts, batch, characters = batch, [], 0
        if texts:
            consume(texts)

    with open_table(path, how, earlier, labelled=False) as (table, source):
        columns, empty = choose(table, how.columns, earlier, labelled=False), Tally(table)
        if table.names or table.width > 1:
            notice(f"{table.name}: {columns}.")
        text_of, source.before_waiting = text_getter(table, columns), flush
        try:
            for number, cells in table.rows:
                batch.append(text := text_of(cells))
                characters += len(text)
                if not text:
                    empty.add("without text", number)
                if len(batch) == most or characters > _CHARACTERS_AT_ONCE:
                    flush()
        except InputError:
            flush()
            raise
    flush()
    empty.report(f"{verb} the empty text for")

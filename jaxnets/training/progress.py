"""Progress on standard error: a live bar in a terminal or notebook, plain lines when piped."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

Record = dict[str, float]
PLAIN_LINES = 10


def _describe(record: Record) -> str:
    return f"epoch {record['epoch']}  loss {record['loss']:.4f}"


@contextlib.contextmanager
def show_progress(steps: int, enabled: bool) -> Iterator[Callable[[Record], None]]:
    """Yields the function to call with each record of the history."""
    if not enabled:
        yield lambda record: None
    elif sys.stderr.isatty() or "ipykernel" in sys.modules:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
        with Progress(
            "Training", *columns, "{task.description}", console=Console(stderr=True)
        ) as bar:
            task = bar.add_task("compiling", total=steps)
            yield lambda r: bar.update(task, completed=r["step"], description=_describe(r))
    else:
        yield _plain_lines(steps)


def _plain_lines(steps: int) -> Callable[[Record], None]:
    start, shown = time.perf_counter(), 0

    def show(record: Record) -> None:
        nonlocal shown
        if (done := int(record["step"]) * PLAIN_LINES // steps) > shown:
            shown = done
            bar, seconds = ("#" * done).ljust(PLAIN_LINES, "."), time.perf_counter() - start
            line = (
                f"Training [{bar}] {record['step']}/{steps}  {seconds:.1f} s  {_describe(record)}"
            )
            print(line, file=sys.stderr, flush=True)

    return show

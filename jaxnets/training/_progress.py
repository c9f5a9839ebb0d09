"""Progress: a live bar in a terminal or a notebook, and plain lines when piped."""

import base64
import collections
import contextlib
import datetime
import html
import math
import sys
import time
from collections.abc import Iterator
from typing import Any

from jaxnets._errors import notice
from jaxnets.training._curve import HEIGHT, WIDTH, loss_curve

Record = dict[str, float]
TRAINING = "Training"
PLAIN_LINES = 10
PLAIN_SECONDS = 60  # a long run gets more lines
NOTEBOOK_SECONDS = 0.25
_FORMATS = {
    "epoch": "epoch {}",
    "loss": "loss {:.4f}",
    "accuracy": "accuracy {:.1%}",
    "learning_rate": "lr {:.2e}",
    "examples_per_second": "{:,.0f} examples/s",
    "texts_per_second": "{:,.0f} texts/s",
}


def _describe(record: Record) -> str:
    return "  ".join(
        _FORMATS[name].format(value) if name in _FORMATS else f"{name} {value:.4g}"
        for name, value in record.items()
        if name not in ("step", "seconds") and not name.startswith("validation_")
    )


class Display:
    """Shows nothing. Its subclasses draw. `steps` is 0 while the total is not known."""

    def __init__(self, steps: int, done: int, title: str = TRAINING) -> None:
        self.steps, self.done, self.title, self.text = steps, done, title, "compiling"
        self.start = time.perf_counter()
        # Only recent records count towards the time left, so compiling soon drops out.
        self._recent = collections.deque([(done, self.start)], maxlen=10)

    def advance(self, step: int, steps: int) -> None:
        self.done, self.steps = step, steps
        self._draw()

    @property
    def _count(self) -> str:
        return f"{self.done}/{self.steps or '?'}"

    def record(self, record: Record) -> None:
        """Takes a record of the history, with its timings."""
        (then, since), now = self._recent[0], time.perf_counter()
        self._recent.append((self.done, now))
        self.text = _describe(record)
        if then < self.done < self.steps:
            left = (self.steps - self.done) * (now - since) / (self.done - then)
            self.text += f"  {datetime.timedelta(seconds=math.ceil(min(left, 1e9)))} left"
        self._recorded()
        names = (name for name in record if name.startswith("validation_"))
        held_out = {name.removeprefix("validation_"): record[name] for name in names}
        if held_out:
            self._say(f"Validation  {_describe({'epoch': record['epoch']} | held_out)}")

    def close(self) -> None:
        pass

    def _draw(self) -> None:
        pass

    def _recorded(self) -> None:
        self._draw()

    def _say(self, line: str) -> None:
        pass


class Lines(Display):
    def __init__(self, steps: int, done: int, title: str = TRAINING) -> None:
        super().__init__(steps, done, title)
        self._shown, self._shown_at = self._share(), self.start

    def _share(self) -> int:
        return self.done * PLAIN_LINES // self.steps if self.steps else 0

    def _recorded(self) -> None:
        share, now = self._share(), time.perf_counter()
        if share > self._shown or now - self._shown_at >= PLAIN_SECONDS:
            self._shown, self._shown_at = share, now
            bar, seconds = ("#" * share).ljust(PLAIN_LINES, "."), now - self.start
            notice(f"{self.title} [{bar}] {self._count}  {seconds:.1f} s  {self.text}")

    def _say(self, line: str) -> None:
        notice(line)


class Terminal(Display):
    def __init__(self, steps: int, done: int, title: str = TRAINING) -> None:
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        super().__init__(steps, done, title)
        wrapping = progress.TextColumn("{task.description}", markup=False, table_column=Column())
        columns = progress.BarColumn(12), progress.MofNCompleteColumn(), wrapping
        self._bar = progress.Progress(title, *columns, console=Console(stderr=True))
        self._task = self._bar.add_task(self.text, total=steps or None, completed=done)
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()

    def _draw(self) -> None:
        counts = {"completed": self.done, "total": self.steps or None}
        self._bar.update(self._task, **counts, description=f" {self.text}")  # type: ignore[arg-type]

    def _say(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False)


class Notebook(Display):
    """Updates one output in place, with the loss curve. Rich's bar would need ipywidgets."""

    def __init__(self, steps: int, done: int, title: str = TRAINING) -> None:
        from IPython.display import display

        super().__init__(steps, done, title)
        self._lines, self._drawn_at = list[str](), self.start
        self._history: list[Record] = []
        self._output: Any = display(self._content(), raw=True, display_id=True)

    def record(self, record: Record) -> None:
        self._history.append(record)
        super().record(record)

    def close(self) -> None:
        self._output.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        text = "\n".join([f"{self.title} {self._count}  {self.text}", *self._lines])
        bar = f'<progress value="{self.done}" max="{self.steps}"></progress>' * bool(self.steps)
        shown = f"{bar}<pre>{html.escape(text)}</pre>"
        if self.title != TRAINING:
            return {"text/plain": text, "text/html": shown}
        # An image, because Jupyter strips inline SVG from a notebook that it does not yet trust.
        svg = base64.b64encode(loss_curve(self._history, self.steps or 1).encode()).decode()
        plot = (
            f'<div><img src="data:image/svg+xml;base64,{svg}" alt="Training loss" '
            f'width="{WIDTH}" height="{HEIGHT}"></div>'
        )
        return {"text/plain": text, "text/html": plot + shown}

    def _draw(self) -> None:
        if (now := time.perf_counter()) - self._drawn_at >= NOTEBOOK_SECONDS:
            self._drawn_at = now
            self._output.update(self._content(), raw=True)

    def _say(self, line: str) -> None:
        self._lines.append(line)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def show_progress(steps: int, done: int, enabled: bool, title: str = TRAINING) -> Iterator[Display]:
    kind = Notebook if _in_notebook() else Terminal if sys.stderr.isatty() else Lines
    with contextlib.closing((kind if enabled else Display)(steps, done, title)) as display:
        yield display

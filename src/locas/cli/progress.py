"""Shows how a reading is going, on stderr: a bar on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rich import progress
from rich.console import Console
from rich.text import Text

from locas.cli.output import note, printable

if TYPE_CHECKING:
    from locas import Progress, StudyProgress

_LOG_SECONDS = 10.0


@contextmanager
def waiting(message: str) -> Iterator[None]:
    """A spinner, on a terminal only."""
    with Console(stderr=True).status(message):
        yield


@contextmanager
def steps() -> Iterator[Callable[[str], None]]:
    """A function to name each step with: a spinner on a terminal, and now and then a log line."""
    console, logged = Console(stderr=True), -_LOG_SECONDS

    def say(step: str) -> None:
        nonlocal logged
        status.update(Text(printable(step)))
        if not console.is_terminal and time.monotonic() - logged >= _LOG_SECONDS:
            logged = time.monotonic()
            note(step)

    with console.status("Loading the model") as status:
        yield say


@contextmanager
def stages() -> Iterator[Callable[["StudyProgress"], None]]:
    with steps() as say:
        yield lambda now: say(f"{now.stage.capitalize()}: {now.done:,} of {now.total:,}")


class Meter:
    """Counts `total` tokens, over one source after another."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.behind = 0  # the tokens of earlier sources
        self._logged = -_LOG_SECONDS
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> "Meter":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def __call__(self, now: "Progress") -> None:
        done, rate = self.behind + now.place, now.tokens / now.seconds
        left = timedelta(seconds=round((self.total - done) / rate))
        line = (
            f"{done:,}/{self.total:,} tokens, {rate:,.0f} tokens/s, {left} left, "
            f"perplexity {now.perplexity:.2f}"
        )
        self._bar.update(self._task, completed=done, description=line)
        if self._bar.disable and time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            note(line)

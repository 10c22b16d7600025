"""Many readings, each into its own memory, sharing the passes of one backbone."""

from collections.abc import Iterable, Iterator
from typing import Any

from locas.learn.learner import learn_together
from locas.learn.reading import Report, Steps


def together(readings: Iterable[Steps], batch: int) -> Iterator[tuple[int, Report]]:
    """Each one's number and report, as it ends. At most `batch` are begun at a time."""
    waiting = enumerate(readings)
    running: dict[int, tuple[Steps, Any]] = {}  # with the chunk that each asks for

    def advance(number: int, steps: Steps, losses: Any) -> Iterator[tuple[int, Report]]:
        try:
            running[number] = steps, steps.send(losses)
        except StopIteration as end:
            running.pop(number, None)
            yield number, end.value

    try:
        while True:
            while len(running) < batch and (joining := next(waiting, None)):
                yield from advance(*joining, None)
            if not running:
                return
            found = learn_together([asked for _, asked in running.values()])
            for (number, (steps, _)), losses in zip(list(running.items()), found, strict=True):
                yield from advance(number, steps, losses)
    finally:
        for steps, _ in running.values():
            steps.close()

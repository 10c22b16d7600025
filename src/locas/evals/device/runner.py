"""Runs the jobs in a child process, which is replaced if a job fails or runs out of time.

A stuck kernel can only be ended with its process, and a CUDA error breaks all later calls in it.
"""

import multiprocessing
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Literal

from locas.errors import LocasError
from locas.evals.device.jobs import SETUP, Figures, Settings, function_of

_JOB_SHARE = 1 / 3  # of the whole limit, that one job may take
_TRACEBACK_FRAMES = 6


@dataclass(frozen=True)
class Outcome:
    status: Literal["ok", "differs", "skipped", "refused", "failed", "out of time"]
    figures: Figures = field(default_factory=dict)
    note: str = ""
    seconds: float = 0.0


def run_jobs(
    names: Sequence[str], settings: Settings, limit: float
) -> Iterator[tuple[str, Outcome]]:
    """Yield the outcome of the set-up, and then of each job, within `limit` seconds in all.

    Raises:
        LocasError: The settings are wrong, or a package that every job needs is missing.
    """
    deadline, child = time.monotonic() + limit, None
    try:
        for name in (SETUP, *names):
            began = time.monotonic()
            if began >= deadline:
                yield name, Outcome("out of time", note="Not started. Raise --limit.")
                continue
            child = child or _Child(settings)
            outcome = child.run(name, min(deadline - began, _JOB_SHARE * limit))
            if name == SETUP and outcome.status in ("skipped", "refused"):
                raise LocasError(outcome.note)
            if outcome.status in ("failed", "out of time"):
                child.stop()
                child = None
            yield name, replace(outcome, seconds=time.monotonic() - began)
    finally:
        if child:
            child.stop()


class _Child:
    def __init__(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, settings))
        self._process.start()
        theirs.close()

    def run(self, name: str, seconds: float) -> Outcome:
        try:
            self._pipe.send(name)
            if not self._pipe.poll(seconds):
                return Outcome("out of time", note=f"Stopped after {seconds:.0f} s. Raise --limit.")
            outcome: Outcome = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            return Outcome("failed", note=f"Its process ended with code {self._process.exitcode}.")
        return outcome

    def stop(self) -> None:
        self._process.kill()
        self._process.join(5)


def _serve(pipe: Connection, settings: Settings) -> None:
    while True:
        pipe.send(run_job(pipe.recv(), settings))


def run_job(name: str, settings: Settings) -> Outcome:
    """Run one job in this process."""
    try:
        figures = resolve_name(function_of(name))(settings)
    except LocasError as error:
        return Outcome("refused", note=str(error))
    except Exception as error:  # a device may raise anything
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and (package := missing.partition(".")[0]) != "locas":
            return Outcome("skipped", note=f"The package {package} is not installed.")
        return Outcome("failed", note=traceback.format_exc(-_TRACEBACK_FRAMES))
    # Written so that NaN differs.
    agrees = all(error <= allowed for error, allowed in figures.get("errors", {}).values())
    return Outcome("ok" if agrees else "differs", figures)

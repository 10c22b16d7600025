"""Runs a benchmark's work in a process of its own, so that its peak RAM is its own."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from locas.errors import LocasError


@contextmanager
def new_process() -> Iterator[Callable[..., Any]]:
    """Yield `call(function, *arguments)`, which runs in one new process and waits for it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            yield lambda function, *arguments: process.submit(function, *arguments).result()
        except BrokenExecutor as error:
            raise LocasError(
                "A benchmark process was killed, most likely for want of RAM. "
                "Try a smaller --window or model."
            ) from error

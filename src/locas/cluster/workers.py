"""Runs jobs on Ray's workers, each of which loads the backbone once."""

import logging
import os
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, starmap
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

from locas.atomic import write_whole
from locas.backbone.backbone import Backbone
from locas.backbone.devices import SPREAD, choose_device
from locas.backbone.fingerprint import same_backbone
from locas.errors import LocasError, require_extra
from locas.scratch import scratch_folder

CPUS_VARIABLE = "LOCAS_RAY_CPUS"  # for each worker
RETRIES = 5  # of a job whose worker or node has died

T = TypeVar("T")
Files = dict[str, bytes]
"""A folder's contents by relative path, which can be sent between machines."""


@dataclass
class _Job(Generic[T]):
    number: int
    run: Callable[[Backbone], T]
    deaths: int = 0  # of the workers that were running it


class Cluster:
    """A connection to Ray, whose workers load the same backbone as the driver.

    Workers are actors, which hold their cores and GPU until they end. Ray would give a task's
    process other GPUs for its next task, while CUDA stayed on the first.
    """

    def __init__(self, backbone: Backbone) -> None:
        self._loading = (
            backbone.name,
            backbone.device.type,
            None if backbone.w8a8 else backbone.precision,
        )
        self._fingerprint = backbone.fingerprint
        self._idle: list[Any] = []

    def map(self, jobs: Iterable[Callable[[Backbone], T]]) -> Iterator[tuple[int, T]]:
        """Yield each job's index and result as it ends. Jobs are built only as workers come free.

        A job is given only to a worker that has started, so none waits for a node that has gone.
        """
        import ray
        from ray.exceptions import OutOfMemoryError, RayActorError, RayError

        cpus, gpus = self._needs()
        new_worker: Any = ray.remote(num_cpus=cpus, num_gpus=gpus)(_Worker)
        waiting, queue = starmap(_Job, enumerate(jobs)), deque[_Job[T]]()
        starting, running, failed_starts = dict[Any, Any](), dict[Any, tuple[Any, _Job[T]]](), 0
        while True:
            # One more than there is room for, which tells an autoscaler to add a node.
            queue += islice(waiting, max(0, _places(cpus, gpus) + 1 - len(queue) - len(running)))
            while queue and self._idle:
                worker, job = self._idle.pop(), queue.popleft()
                running[worker.run.remote(job.run)] = worker, job
            while len(starting) < len(queue):
                worker = new_worker.remote(self._loading, self._fingerprint)
                starting[worker.start.remote()] = worker
            while len(starting) > len(queue):
                ray.kill(starting.popitem()[1])
            if not (running or starting):
                return
            (ended,), _ = ray.wait([*running, *starting])
            worker, done = running.pop(ended, None) or (starting.pop(ended), None)
            try:
                found: Any = ray.get(ended)
            except RayError as error:
                # Idle workers may have died with it, and would each cost the job a retry.
                for each in (worker, *self._idle):
                    ray.kill(each)
                self._idle.clear()
                if done:
                    done.deaths += 1
                    queue.appendleft(done)
                else:
                    failed_starts += 1
                deaths = done.deaths if done else failed_starts / len(queue)
                if deaths > RETRIES or not isinstance(error, RayActorError | OutOfMemoryError):
                    raise _failure(error) from error
                continue
            self._idle.append(worker)
            failed_starts = 0
            if done:
                yield done.number, found

    def _needs(self) -> tuple[int, int]:
        """A worker's cores and GPUs. Ray would wait forever for what no node has."""
        cpus, gpus = os.environ.get(CPUS_VARIABLE, "1"), int(self._loading[1] == "cuda")
        cores = [node.get("CPU", 0) for node in _nodes() if node.get("GPU", 0) >= gpus]
        if not cores:
            raise LocasError(
                "The model is on a GPU here, but no node of the Ray cluster has one. "
                "Add --device cpu, or add a node with a GPU."
            )
        if not (cpus.isdecimal() and 0 < int(cpus) <= max(cores)):
            raise LocasError(f"{CPUS_VARIABLE} must be from 1 to {max(cores):.0f}, a node's most.")
        return int(cpus), gpus


class _Worker:
    def __init__(self, loading: tuple[str, str, str | None], fingerprint: str) -> None:
        self._loading, self._fingerprint = loading, fingerprint

    def start(self) -> None:
        """Returns once Ray has found this worker a place."""

    def run(self, job: Callable[[Backbone], T]) -> T:
        """Run a job, with a temporary store."""
        backbone = self._backbone
        if not same_backbone(backbone.fingerprint, self._fingerprint):
            raise LocasError(f"Its copy of {backbone.name} has other weights than the driver's.")
        with scratch_folder() as home, backbone.use_adapter(None):
            os.environ["LOCAS_HOME"] = str(home)
            return job(backbone)

    @cached_property
    def _backbone(self) -> Backbone:
        return Backbone.load(*self._loading)


def driver_device(wanted: str | None) -> str | None:
    """The driver's device, which workers use too. MPS, which Linux lacks, is never a default."""
    return "cpu" if wanted in (None, SPREAD) and choose_device(wanted).type == "mps" else wanted


@contextmanager
def joined(address: str, backbone: Backbone) -> Iterator[Cluster]:
    """Connect to the Ray cluster at `address`. Workers use the backbone's device type and dtype."""
    require_extra("--ray", "ray", "ray")
    import ray

    try:
        head = urlsplit(address if "://" in address else f"//{address}")
        if head.port:  # Ray itself would try for minutes
            socket.create_connection((head.hostname, head.port), timeout=10).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise LocasError(f"Can't join a Ray cluster at {address}: {error}.") from error
    try:
        yield Cluster(backbone)
    finally:
        ray.shutdown()


def _nodes() -> list[dict[str, float]]:
    """The resources of each living node."""
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _places(cpus: int, gpus: int) -> int:
    """How many workers the cluster has room for."""
    by_cores = ((node.get("CPU", 0) // cpus, node.get("GPU", 0)) for node in _nodes())
    return int(sum(min(places, own_gpus) if gpus else places for places, own_gpus in by_cores))


def _failure(error: Exception) -> LocasError:
    cause = str(getattr(error, "cause", error)).strip().partition("\n")[0]
    return LocasError(f"A worker failed: {cause} What has finished is kept.")


def pack(folder: Path) -> Files:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def unpack(files: Files, folder: Path) -> None:
    """Write `files` into `folder`, deepest first, since a file higher up may mark them as
    complete."""
    for name in sorted(files, key=lambda name: -name.count("/")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, files[name], private=True)

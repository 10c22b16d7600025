"""Answers `locas ask`, in the same way in the command's own process and in a host."""

import gc
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Protocol

from locas.backbone.backbone import Backbone
from locas.backbone.devices import SPREAD, choose_device
from locas.backbone.fingerprint import same_backbone
from locas.errors import LocasError
from locas.memory.slots import Memory
from locas.model.arguments import check_fits
from locas.model.choosing import best_matches, confidence
from locas.model.disk_storage import DiskStorage
from locas.model.load import mismatch_advice
from locas.model.model import Model
from locas.resident.messages import Declined, Emit, Request
from locas.retrieval import models
from locas.retrieval.registry import SyncedRetriever
from locas.store.store import Store


class Backbones(Protocol):
    """Where an `Answerer` gets its backbones."""

    def names(self) -> list[str]:
        """The models that are loaded. Any thread may call this."""

    def find(self, name: str, request: Request) -> Backbone | None:
        """The loaded backbone that `name` and the request's options would give, if any."""

    def load(self, name: str, request: Request) -> Backbone:
        """Load a backbone in place of the last, or raise `Declined`."""

    def check(self, names: set[str], request: Request) -> None:
        """Raise `Declined` if one of these models could not be had."""


class LoadedBackbones:
    """Loads any backbone, and keeps the latest."""

    def __init__(self) -> None:
        self._key: object = None
        self._backbone: Backbone | None = None

    def names(self) -> list[str]:
        return [backbone.name] if (backbone := self._backbone) else []

    def find(self, name: str, request: Request) -> Backbone | None:
        return self._backbone if self._key == self._key_of(name, request) else None

    def load(self, name: str, request: Request) -> Backbone:
        if self._backbone:
            self._backbone = None
            gc.collect()  # a backbone and its hooks refer to each other
        self._key = self._key_of(name, request)
        self._backbone = Backbone.load(name, request.device, request.dtype)
        return self._backbone

    def check(self, names: set[str], request: Request) -> None:
        pass

    def _key_of(self, name: str, request: Request) -> object:
        return name, _files_of(name), request.device, request.dtype


class ServedBackbone:
    """The server's backbone, which was loaded with `device` and `dtype`. A request that names no
    device or dtype takes the server's."""

    def __init__(self, backbone: Backbone, device: str | None, dtype: str | None) -> None:
        self._backbone, self._device, self._dtype = backbone, device, dtype
        self._files = _files_of(backbone.name)

    def names(self) -> list[str]:
        return [self._backbone.name]

    def find(self, name: str, request: Request) -> Backbone | None:
        backbone = self._backbone
        same_model = name == backbone.name and _files_of(name) == self._files
        same_dtype = request.dtype in (None, self._dtype)
        return backbone if same_model and same_dtype and self._is_on(request.device) else None

    def load(self, name: str, request: Request) -> Backbone:
        raise Declined

    def check(self, names: set[str], request: Request) -> None:
        if not all(self.find(name, request) for name in names):
            raise Declined

    def _is_on(self, device: str | None) -> bool:
        if device in (None, self._device):
            return True
        if SPREAD in (device, self._device):
            return False
        with suppress(LocasError):
            wanted, own = choose_device(device), self._backbone.device
            return (wanted.type, wanted.index or 0) == (own.type, own.index or 0)
        return False


class _Opened(NamedTuple):
    weights_id: object
    files: set[Path]  # of all the memory's versions
    backbone: Backbone
    model: Model


class Answerer:
    """Keeps the `kept` memories that were last asked open, for as long as they are current."""

    def __init__(self, store: Store, backbones: Backbones, kept: int = 4) -> None:
        self._store, self.backbones, self._kept = store, backbones, kept
        self._opened: dict[str, _Opened] = {}  # by name, oldest first. None of them is in use

    def answer(self, request: Request, emit: Emit) -> Iterator[None]:
        """Emit the answer's events, and yield after each step. Several answers may be under way,
        on one thread."""
        needed = {
            name: request.model_for(self._store.folder(name).history.current().summary.model)
            for name in request.names
        }
        self.backbones.check(set(needed.values()), request)
        models.forget_failures()
        name = self._choose(request, needed, emit)
        opened = self._open(name, request, emit)
        emit({"memory": name})
        with opened.backbone.use_adapter(opened.model.memory):
            answer = opened.model.ask(
                request.question,
                max_tokens=request.max_tokens,
                temperature=request.temperature,
                closed_book=request.closed_book,
                stream=True,
            )
        for piece in answer:
            emit({"text": piece})
            yield
        recited = answer.recited
        document = {
            "memory": name,
            "answer": answer.text,
            "sources": [asdict(excerpt) for excerpt in answer.sources],
            "closed_book": answer.closed_book,
            "citations": [asdict(excerpt) for excerpt in answer.citations],
            "status": answer.status,
            "recited": [asdict(excerpt) for excerpt in recited],
        }
        self._keep(name, opened)
        emit(
            {
                "result": document,
                "citations": [excerpt.citation for excerpt in answer.citations],
                "recited": [excerpt.citation for excerpt in recited],
            }
        )

    def release_stale(self) -> None:
        """Close the memories that have a newer version, or are gone, so that no forgotten weights
        or prompts stay in use."""
        for name, opened in list(self._opened.items()):
            with suppress(LocasError, OSError):
                if opened.files == self._store.folder(name).weights_files():
                    continue
            del self._opened[name]

    def _choose(self, request: Request, needed: dict[str, str], emit: Emit) -> str:
        """The memory most likely to know the answer: by retrieval, then by its confidence."""
        names = request.names
        if len(names) > 1:
            corpora = [self._store.folder(name).catalogue.corpus for name in names]
            best = best_matches(request.question, list(map(SyncedRetriever, corpora)))
            names = [names[number] for number in best] or names
        if len(names) == 1:
            return names[0]
        scores = {}
        for name in sorted(names, key=needed.__getitem__):  # so that each backbone is loaded once
            scores[name] = self._confidence(name, request, emit)
        return max(names, key=scores.__getitem__)

    def _confidence(self, name: str, request: Request, emit: Emit) -> float:
        self._keep(name, opened := self._open(name, request, emit))
        return confidence(opened.backbone, opened.model.memory, request.question)

    def _open(self, name: str, request: Request, emit: Emit) -> _Opened:
        """The memory's current version. No other answer uses its `Model` until it is kept again."""
        folder = self._store.folder(name)
        files, weights_id = folder.weights_files(), folder.weights_id()
        if kept := self._opened.pop(name, None):
            found = self.backbones.find(request.model_for(kept.model.memory.model), request)
            if kept.weights_id == weights_id and kept.backbone is found:
                return kept
            del kept, found
        storage = DiskStorage(name, self._store)
        memory = storage.current()
        backbone = self._backbone_for(memory, request, emit)
        check_fits(memory, backbone, name, mismatch_advice(request.model))
        with backbone.use_adapter(None):  # a new `Model` would leave its memory on the backbone
            model = Model(backbone, memory.to(backbone.device), storage)
        return _Opened(weights_id, files, backbone, model)

    def _backbone_for(self, memory: Memory, request: Request, emit: Emit) -> Backbone:
        """A loaded backbone that doesn't fit is loaded again: the hub's copy may have changed."""
        name = request.model_for(memory.model)
        found = self.backbones.find(name, request)
        if found and same_backbone(found.fingerprint, memory.fingerprint):
            return found
        del found
        emit({"loading": True})
        self._opened.clear()
        return self.backbones.load(name, request)

    def _keep(self, name: str, opened: _Opened) -> None:
        self._opened[name] = opened
        for oldest in list(self._opened)[: -self._kept]:
            del self._opened[oldest]


def _files_of(model: str) -> object:
    """A value that changes when a model's folder is moved or written to."""
    with suppress(OSError, ValueError):
        files = {path.name: path.stat() for path in Path(model).iterdir() if path.is_file()}
        return {name: (each.st_size, each.st_mtime_ns) for name, each in files.items()}
    return None

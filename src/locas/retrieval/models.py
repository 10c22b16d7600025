"""Loads each of search's models once for the process, and only when it is first needed."""

import logging
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from locas.errors import LocasError, require_text

if TYPE_CHECKING:
    from locas.retrieval.encoders import Embedder, Reader, Reranker
    from locas.retrieval.judge import Judge

DEFAULT_EMBEDDER = "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
READER = "deepset/tinyroberta-squad2"
JUDGE = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
RETRIEVER_VARIABLE = "LOCAS_RETRIEVER"  # the default retriever's name
KEYWORDS_ONLY = "bm25"  # with this in the variable, none of these models is loaded

_log = logging.getLogger(__name__)
_lock = threading.Lock()
_loaded: dict[tuple[str, str], Any] = {}  # by class and name. A failure is kept as None


def embedder(name: str = DEFAULT_EMBEDDER) -> "Embedder | None":
    return cast(
        "Embedder | None", optional_encoder("Embedder", name, "Search goes on by keywords alone.")
    )


def reranker() -> "Reranker | None":
    return cast(
        "Reranker | None",
        optional_encoder("Reranker", RERANKER, "Search goes on without reranking."),
    )


def reader() -> "Reader | None":
    return cast(
        "Reader | None",
        optional_encoder("Reader", READER, "Citations are chosen by shared words alone."),
    )


def judge() -> "Judge | None":
    consequence = "Earlier statements are kept beside later ones, with their dates."
    return cast("Judge | None", optional_encoder("Judge", JUDGE, consequence))


def checked_embedder(choice: str | os.PathLike[str]) -> str:
    """The name to store for an embedder that a user chose. One that can't be loaded is refused."""
    from locas.retrieval.encoders import Embedder

    name = require_text("The embedder", str(choice) if isinstance(choice, os.PathLike) else choice)
    if name and (folder := Path(name).expanduser()).is_dir():
        name = str(folder.resolve())
    with _lock:
        _loaded["Embedder", name] = _loaded.get(("Embedder", name)) or Embedder(name)
    return name


def forget_failures() -> None:
    """Try again, when they are next needed, the models that could not be loaded."""
    with _lock:
        for key in [key for key, model in _loaded.items() if model is None]:
            del _loaded[key]


def optional_encoder(kind: str, name: str, consequence: str) -> Any:
    """The shared instance of the class `kind` in `encoders`, or None if models are switched off.
    One that can't be loaded gives None too, and logs the cause and the `consequence` once."""
    if os.environ.get(RETRIEVER_VARIABLE) == KEYWORDS_ONLY:
        return None
    with _lock:
        if (kind, name) not in _loaded:
            from locas.retrieval import encoders, judge

            try:
                _loaded[kind, name] = getattr(judge if kind == "Judge" else encoders, kind)(name)
            except LocasError as error:
                _loaded[kind, name] = None
                _log.warning("%s %s", error, consequence)
        return _loaded[kind, name]

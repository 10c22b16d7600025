"""Finds the inputs of a command, and checks every one before any is used."""

import io
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from locas.errors import LocasError
from locas.sources.encodings import check_not_binary, choose_encoding

MAX_INPUT_BYTES = 256 * 2**20
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown")
STDIN = "-"
_PIECE = 2**16


@dataclass(frozen=True)
class TextFile:
    """A file that is known to decode. Iterating gives its text in pieces, with `\\n` line ends."""

    name: str
    path: Path
    encoding: str

    def __iter__(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self.encoding) as file:
                yield file.read(_PIECE).removeprefix("\ufeff")
                yield from iter(lambda: file.read(_PIECE), "")
        except OSError as error:
            raise LocasError(f"Can't read {self.name}: {error.strerror}.") from error
        except UnicodeError as error:
            raise LocasError(
                f"{self.name} is not valid {self.encoding}. Name its encoding with --encoding."
            ) from error


@dataclass(frozen=True)
class Inputs:
    """The files to read, and those in a folder that were passed over as not text."""

    files: list[TextFile]
    passed_over: list[str]


@contextmanager
def checked_inputs(arguments: Sequence[str], encoding: str | None = None) -> Iterator[Inputs]:
    """Expand and check `arguments`. Pipes are kept in temporary files until the block ends."""
    if encoding is not None:
        _check_encoding_name(encoding)
    inputs = Inputs([], [])
    with ExitStack() as cleanup:
        for argument in dict.fromkeys(arguments):
            try:
                for name, path in _expand(argument, inputs.passed_over, cleanup):
                    inputs.files.append(_check(_storable(name), path, encoding))
            except OSError as error:
                culprit = _storable(str(error.filename or argument))
                raise LocasError(f"Can't read {culprit}: {error.strerror}.") from error
        yield inputs


def _expand(argument: str, passed_over: list[str], cleanup: ExitStack) -> list[tuple[str, Path]]:
    path = Path(argument)
    if argument == STDIN:
        return [("stdin", _spool(sys.stdin.buffer, cleanup))]
    if not argument or not path.exists():
        raise LocasError(f"There is no file or folder at {argument!r}.")
    if path.is_file():
        return [(argument, path)]
    if not path.is_dir():
        with path.open("rb") as pipe:
            return [(argument, _spool(pipe, cleanup))]
    found = []
    for file in _walk(path):
        if file.suffix.lower() in TEXT_SUFFIXES and file.is_file():
            found.append((str(file), file))
        else:
            passed_over.append(_storable(str(file)))
    if not found:
        raise LocasError(f"{argument} holds no text files ({', '.join(TEXT_SUFFIXES)}).")
    return found


def _walk(folder: Path) -> Iterator[Path]:
    """Everything under `folder` in name order, but for hidden names. Linked folders can loop."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_dir() and not entry.is_symlink():
            yield from _walk(entry)
        else:
            yield entry


def _spool(stream: BinaryIO, cleanup: ExitStack) -> Path:
    """Copy a pipe, to just past the size limit, so that it can be read more than once."""
    path = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="locas-"))) / "input"
    with path.open("wb") as copy:
        while copy.tell() <= MAX_INPUT_BYTES and (block := stream.read(_PIECE)):
            copy.write(block)
    return path


def _check(name: str, path: Path, encoding: str | None) -> TextFile:
    if path.stat().st_size > MAX_INPUT_BYTES:
        raise LocasError(
            f"{name} is over the limit of {MAX_INPUT_BYTES // 2**20} MiB for one input. "
            "Split it into smaller files."
        )
    if encoding is None:
        with path.open("rb") as raw:
            encoding = choose_encoding(name, raw)
    file = TextFile(name, path, encoding)
    blank = True
    for piece in file:
        check_not_binary(name, piece)
        blank = blank and not piece.strip()
    if blank:
        raise LocasError(f"{name} is empty: there is no text to read.")
    return file


def _check_encoding_name(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError as error:
        raise LocasError(
            f"{encoding!r} is not a text encoding. Try utf-8, cp1252 or gb18030."
        ) from error


def _storable(name: str) -> str:
    """A file name need not be valid Unicode, but a source's name must."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")

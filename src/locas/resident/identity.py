"""Names a host's socket after its code and environment, so that only a matching client finds it."""

import hashlib
import os
import site
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import locas

PACKAGE = Path(locas.__file__).resolve().parent
SERVER, RESIDENT = "server", "resident"

# Variables that decide which files are loaded, from where, and how they are run.
_PREFIXES = (
    *("LOCAS_", "HF_", "HUGGINGFACE_", "TRANSFORMERS_", "TORCH_", "PYTORCH_"),
    *("CUDA_", "HIP_", "ROCR_", "OMP_", "MKL_", "ONEDNN_", "ATEN_"),
)
_NAMES = ("HOME", "XDG_CACHE_HOME", "TZ", "PYTHONPATH", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_FOLDERS = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "LOCAS_CACHE", "XDG_CACHE_HOME")
_PER_COMMAND = ("LOCAS_HOME", "LOCAS_KEEP_ALIVE", "LOCAS_NO_RESIDENT")


def server_name() -> str:
    """The start of a server's name. Its model is loaded already, so few variables matter."""
    return f"{SERVER}-{_digest(_code(), os.environ.get('LOCAS_RETRIEVER') or '')}"


def resident_name() -> str:
    """Installing or removing a package changes its folder's time, and so this name."""
    packages = _modified([*site.getsitepackages(), site.getusersitepackages()])
    return f"{RESIDENT}-{_digest(_code(), packages, sorted(settings().items()))}"


def settings() -> dict[str, str]:
    """The variables that a resident process must share with its client. Folders are made absolute,
    since the two work in different ones."""
    return {
        name: str(Path(value).absolute()) if name in _FOLDERS and _is_relative(value) else value
        for name, value in os.environ.items()
        if (name.startswith(_PREFIXES) or name.upper() in _NAMES) and name not in _PER_COMMAND
    }


def _is_relative(path: str) -> bool:
    """The libraries expand a leading ~ or $ themselves."""
    return bool(path) and not path.startswith(("/", "~", "$"))


def _code() -> object:
    """This copy of Locas. Editing it, as in a clone, changes the files' times."""
    files = (
        f"{folder}/{name}"
        for folder, _, names in os.walk(PACKAGE)
        for name in names
        if name.endswith(".py")
    )
    return locas.__version__, sys.prefix, _modified(files)


def _modified(paths: Iterable[str]) -> list[tuple[str, int]]:
    found = []
    for path in sorted(paths):
        with suppress(OSError):
            found.append((path, Path(path).stat().st_mtime_ns))
    return found


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]

"""Locas gives an open language model a memory in its weights.

The names in `__all__` are public, and all else is internal. They are imported on first use,
so that the command can list memories without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from locas.errors import LocasError
from locas.recipe import Recipe

if TYPE_CHECKING:
    from locas.learn.reading import Progress, Report
    from locas.memory.glu import Memory
    from locas.model.facade import Model
    from locas.model.opening import attach, load, open
    from locas.recall.answers import Answer

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "LocasError",
    "Memory",
    "Model",
    "Progress",
    "Recipe",
    "Report",
    "attach",
    "load",
    "open",
]

_HOMES = {
    "Answer": "recall.answers",
    "Memory": "memory.glu",
    "Model": "model.facade",
    "Progress": "learn.reading",
    "Report": "learn.reading",
    "attach": "model.opening",
    "load": "model.opening",
    "open": "model.opening",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'locas' has no attribute {name!r}")
    return getattr(import_module(f"locas.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

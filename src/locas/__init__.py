"""Locas gives an open language model a memory in its weights.

The names in `__all__` are public, and all else is internal. They are imported on first use,
so that the command can list memories without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from locas.errors import LocasError
from locas.export import Export
from locas.recipe import Recipe

if TYPE_CHECKING:
    from locas.backbone.architectures import Architecture, register_architecture
    from locas.generate.answers import Answer
    from locas.learn.gradients import Gradients
    from locas.learn.initialisers import LayerView, register_initialiser
    from locas.learn.loop import Progress, Report
    from locas.learn.losses import register_loss
    from locas.learn.optimisers import Optimiser, register_optimiser
    from locas.loaders.files import documents
    from locas.memory.nl_svd import nl_svd
    from locas.memory.slots import Memory
    from locas.model.inspection import Slot, SlotExample
    from locas.model.load import attach, load, open
    from locas.model.maintenance import merge
    from locas.model.model import Model
    from locas.retrieval.base import Hit
    from locas.store.syncing import SyncPlan
    from locas.study.base import StudyProgress
    from locas.study.session import StudyReport
    from locas.text.claims import Statement
    from locas.text.excerpts import Excerpt

__version__ = "0.2.0"
__all__ = [
    "Answer",
    "Architecture",
    "Excerpt",
    "Export",
    "Gradients",
    "Hit",
    "LayerView",
    "LocasError",
    "Memory",
    "Model",
    "Optimiser",
    "Progress",
    "Recipe",
    "Report",
    "Slot",
    "SlotExample",
    "Statement",
    "StudyProgress",
    "StudyReport",
    "SyncPlan",
    "attach",
    "documents",
    "load",
    "merge",
    "nl_svd",
    "open",
    "register_architecture",
    "register_initialiser",
    "register_loss",
    "register_optimiser",
]

_MODULES = {
    "Answer": "generate.answers",
    "Architecture": "backbone.architectures",
    "Excerpt": "text.excerpts",
    "Gradients": "learn.gradients",
    "Hit": "retrieval.base",
    "LayerView": "learn.initialisers",
    "Memory": "memory.slots",
    "Model": "model.model",
    "Optimiser": "learn.optimisers",
    "Progress": "learn.loop",
    "Report": "learn.loop",
    "Slot": "model.inspection",
    "SlotExample": "model.inspection",
    "Statement": "text.claims",
    "StudyProgress": "study.base",
    "StudyReport": "study.session",
    "SyncPlan": "store.syncing",
    "attach": "model.load",
    "documents": "loaders.files",
    "load": "model.load",
    "merge": "model.maintenance",
    "nl_svd": "memory.nl_svd",
    "open": "model.load",
    "register_architecture": "backbone.architectures",
    "register_initialiser": "learn.initialisers",
    "register_loss": "learn.losses",
    "register_optimiser": "learn.optimisers",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'locas' has no attribute {name!r}")
    return getattr(import_module(f"locas.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

"""The ways to get a `Model`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from locas.backbone.backbone import Backbone
from locas.learn.initialisers import new_memory
from locas.model.arguments import check_fits, check_same_recipe
from locas.model.disk_storage import DiskStorage
from locas.model.learning import ModelState
from locas.model.model import Model
from locas.recipe import DEFAULT_MODEL, Kind, Recipe, Write, choose_recipe
from locas.retrieval.base import Retriever
from locas.retrieval.models import checked_embedder
from locas.retrieval.registry import retriever_factory


def load(
    model: str | PathLike[str] = DEFAULT_MODEL,
    *,
    preset: str | Recipe = "default",
    width: int | None = None,
    kind: Kind | None = None,
    write: Write | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    retriever: str | Retriever | None = None,
    embedder: str | PathLike[str] | None = None,
) -> Model:
    """Load a backbone and give it a new memory, which is kept in RAM.

    Args:
        model: A Hugging Face model's name or folder.
        preset: A preset's name, or a `Recipe`.
        width: Slots in each layer. This and the next two override the preset.
        kind: The slots' form, "glu" or "mlp". Default: that of the backbone's FFN.
        write: The update rule. Default: "backprop".
        device: Default: the best one available.
        dtype: Default: the fastest that is safe on the device. On a CPU, a Llama-like model then
            generates from a copy with 8-bit weights and activations. Naming a dtype prevents that.
        retriever: A retriever's name, or a `Retriever` that serves only this model. Default:
            "hybrid", or the name in `LOCAS_RETRIEVER`.
        embedder: The name or folder of a Sentence Transformers model for hybrid search. Default:
            "intfloat/e5-small-v2", which reads English.

    Raises:
        LocasError: The model can't be found or is not supported, or an option is invalid.
    """
    recipe = choose_recipe(preset, width=width, kind=kind, write=write)
    factory = retriever_factory(retriever)  # refuses a bad one before the model loads
    embedder = None if embedder is None else checked_embedder(embedder)
    with _detaching_on_error(Backbone.load(str(model), device, dtype)) as backbone:
        memory = new_memory(backbone, recipe, exact_width=width is not None)
        return Model(backbone, memory, None, factory, embedder)


def attach(
    hf_model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    preset: str | Recipe = "default",
    width: int | None = None,
    kind: Kind | None = None,
    write: Write | None = None,
    retriever: str | Retriever | None = None,
    embedder: str | PathLike[str] | None = None,
) -> Model:
    """Give a loaded model a new memory, in RAM. Its dtype, device and weights don't change.

    Args:
        hf_model: A causal language model from transformers.
        tokenizer: Its tokenizer.
        preset, width, kind, write, retriever, embedder: As in `load`.

    Raises:
        LocasError: The model is not supported or already has a memory, or an option is invalid.
    """
    recipe = choose_recipe(preset, width=width, kind=kind, write=write)
    factory = retriever_factory(retriever)
    embedder = None if embedder is None else checked_embedder(embedder)
    with _detaching_on_error(Backbone(hf_model, tokenizer)) as backbone:
        memory = new_memory(backbone, recipe, exact_width=width is not None)
        return Model(backbone, memory, None, factory, embedder)


def open(
    name: str,
    *,
    create: bool = False,
    model: str | PathLike[str] | None = None,
    preset: str | Recipe | None = None,
    width: int | None = None,
    kind: Kind | None = None,
    write: Write | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    retriever: str | Retriever | None = None,
    embedder: str | PathLike[str] | None = None,
) -> Model:
    """Open a stored memory on its backbone. What the model learns is stored.

    Args:
        name: The memory's name.
        create: Start the memory from the other options if it doesn't exist.
        model: The backbone's name or folder. Default: the one that the memory was made with.
        preset, width, kind, write: As in `load`. An existing memory must agree with any given.
        device, dtype, retriever: As in `load`. The choice is not stored.
        embedder: As in `load`. The memory keeps this choice.

    Raises:
        LocasError: The memory is missing or damaged, or disagrees with the backbone or an option.
    """
    stored, factory = DiskStorage(name), retriever_factory(retriever)
    embedder = None if embedder is None else checked_embedder(embedder)
    if not stored.exists() and create:
        recipe = choose_recipe(preset or "default", width=width, kind=kind, write=write)
        with _detaching_on_error(
            Backbone.load(str(model or DEFAULT_MODEL), device, dtype)
        ) as backbone:
            memory = new_memory(backbone, recipe, exact_width=width is not None)
            return Model(backbone, memory, stored, factory, embedder)
    memory = stored.current()
    check_same_recipe(name, memory, preset, width=width, kind=kind, write=write)
    with _detaching_on_error(Backbone.load(str(model or memory.model), device, dtype)) as backbone:
        check_fits(memory, backbone, name, mismatch_advice(model))
        return Model(backbone, memory.to(backbone.device), stored, factory, embedder)


@contextmanager
def _detaching_on_error(backbone: Backbone) -> Iterator[Backbone]:
    """Remove the backbone's hooks if the block fails."""
    try:
        yield backbone
    except BaseException:
        backbone.detach()
        raise


def backbone_for(
    names: Sequence[str], model: str | None, device: str | None, dtype: str | None
) -> Backbone:
    """Load the backbone that all the named memories were made with."""
    first = DiskStorage(names[0]).current()
    with _detaching_on_error(Backbone.load(model or first.model, device, dtype)) as backbone:
        for name in names:
            advice = f"`locas rebuild {name} -m MODEL` moves a memory to another backbone."
            check_fits(DiskStorage(name).current(), backbone, name, advice)
        return backbone


def open_state(name: str, model: str | None, device: str | None, dtype: str | None) -> ModelState:
    """A stored memory on its backbone, for a command that needs no `Model`."""
    backbone, storage = backbone_for([name], model, device, dtype), DiskStorage(name)
    backbone.adapter = memory = storage.current().to(backbone.device)
    return ModelState(backbone, memory, storage)


def mismatch_advice(model: object) -> str:
    """What to do when a stored memory doesn't fit the backbone. `model` is the user's choice."""
    first = "Leave out -m" if model else "Name a copy of the original with -m"
    return f"{first}, or start a new memory for this model."

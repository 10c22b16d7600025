"""Loads a model and its tokenizer from a folder or the hub, and explains why it couldn't."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import constants, errors
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging as transformers_logging

from locas.backbone.architectures import BUILT_IN, unsupported
from locas.backbone.devices import choose_device, choose_dtype
from locas.backbone.ffn import find_ffns
from locas.errors import LocasError

T = TypeVar("T")


def load_pretrained(
    name: str, device: str | torch.device | None, dtype: str | torch.dtype | None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """A cached model needs no network, and so stays the one that its memories were made with."""
    device = choose_device(device)
    dtype = choose_dtype(dtype, device)
    if Path(name).expanduser().is_dir():
        name = str(Path(name).expanduser().resolve())
    model, tokenizer = fetched(name, partial(_load, name, dtype))
    torch.nn.Module.to(model, device)
    return model, tokenizer


def fetched(name: str, load: Callable[[bool], T]) -> T:
    """`load(True)` takes from the cache alone. Only if that fails does `load(False)` download."""
    with _quiet():
        with suppress(Exception):  # not cached, or only in part: the second try tells
            return load(True)
        try:
            return load(False)
        except LocasError:
            raise
        except Exception as error:  # the libraries underneath share no base class
            raise LocasError(_explain(name, error)) from error


def _load(
    name: str, dtype: torch.dtype, local: bool
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    config, _ = PreTrainedConfig.get_config_dict(name, local_files_only=local)
    if not config:
        raise LocasError(f"{name} is not a Hugging Face model: it has no config.json.")
    _check_shape(name, config.get("model_type", ""), local)
    tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=local, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LocasError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name,
        dtype=dtype,
        local_files_only=local,
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
    )
    model, info = loaded
    if missing := sorted(info["missing_keys"]):
        raise LocasError(f"{name} is not a whole language model: it lacks {missing[0]}.")
    return model, tokenizer


def _check_shape(name: str, model_type: str, local: bool) -> None:
    """Refuse a model that can't have a memory before any of its weights are downloaded."""
    if model_type in BUILT_IN:
        return
    if model_type not in CONFIG_MAPPING:
        raise unsupported(name, model_type, "it needs code that transformers doesn't have")
    config = AutoConfig.from_pretrained(name, local_files_only=local, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported(name, model_type, "it is not a causal language model")
    with torch.device("meta"):
        find_ffns(name, AutoModelForCausalLM.from_config(config))


def _explain(name: str, error: BaseException) -> str:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if caused_by(errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
    if caused_by(errors.HFValidationError) or any(_refused(cause) for cause in causes):
        return (
            f"Can't find the model {name}: it is neither a folder nor a model that "
            "huggingface.co offers you. Check the name."
        )
    if caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled):
        why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the network is unreachable"
        return (
            f"The model {name} is not cached, and can't be downloaded: {why}. "
            "Go online once, or name a model folder."
        )
    return f"Can't load the model {name}: {str(error).strip().partition(chr(10))[0]}"


def _refused(error: BaseException) -> bool:
    """Whether the hub answered that it has no such model for us. A missing file is not that."""
    return (
        isinstance(error, errors.HfHubHTTPError)
        and not isinstance(error, errors.EntryNotFoundError)
        and error.response.status_code in (401, 403, 404)
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """The library prints nothing, so its dependencies' bars and notices are held back."""
    bars = transformers_logging.is_progress_bar_enabled()
    loggers = [logging.getLogger(name) for name in ("transformers", "huggingface_hub")]
    levels = [logger.level for logger in loggers]
    transformers_logging.disable_progress_bar()
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        if bars:
            transformers_logging.enable_progress_bar()

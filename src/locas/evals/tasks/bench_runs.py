"""The runs of `locas bench`, each of which is meant for a new process."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from locas.backbone import cpu_matmul
from locas.backbone.backbone import Backbone
from locas.backbone.devices import dtype_name
from locas.backbone.loading import load_pretrained
from locas.backbone.quantised import form_of
from locas.evals import machine
from locas.evals.baselines.hf_reference import piecewise_losses, recomputed_losses, stock_pass
from locas.evals.methods import LoraSettings, Method, diverged, reader_for
from locas.recipe import Recipe

_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Setup:
    """The text, model and settings of a run."""

    file: str
    model: str
    environment: str  # the start of each cache key
    ids: list[int]  # to be read
    ids_afterwards: list[int]  # scored after reading, with learning off
    timed_tokens: int
    window: int
    device: str
    dtype: str | None  # None for Locas's default
    threads: int
    stock_route: bool = False  # whether to do without the products of `cpu_matmul`


@dataclass(frozen=True)
class Run:
    losses: list[float] = field(default_factory=list)
    losses_afterwards: list[float] = field(default_factory=list)
    seconds: float = 0.0  # for the timed tokens
    seconds_in_all: float | None = None
    parameters: int = 0
    peak_ram_gb: float | None = None
    dtype: str = ""  # this and the route are as the process found them
    route: str = "stock"


def run_stock(setup: Setup) -> Run:
    model = _load(setup)[0]
    ids = _tensor(setup, setup.ids[: setup.timed_tokens])
    began = machine.clock(ids.device)
    stock_pass(model, ids, setup.window)
    seconds, dtype = machine.clock(ids.device) - began, form_of(model) or dtype_name(model.dtype)
    return Run(seconds=seconds, peak_ram_gb=machine.peak_ram_gb(), dtype=dtype)


def run_recomputed(setup: Setup) -> Run:
    """The bare backbone in stock transformers, which is also Temp-LoRA with learning off."""
    model = _load(setup)[0]
    losses = recomputed_losses(model, _tensor(setup, setup.ids), setup.window)
    return Run(losses.tolist(), _afterwards(setup, model))


def run_method(setup: Setup, method: Method) -> Run:
    """Read with the same reader as `eval pg19`, then score the following tokens frozen."""
    with _route(setup):
        # Only Locas has W8A8, so it is no part of a baseline, nor of equal arithmetic.
        shipped = setup.dtype is None and not setup.stock_route
        w8a8 = shipped and isinstance(method.learner, Recipe)
        return _read(setup, method, Backbone(*_load(setup), w8a8=w8a8))


def _read(setup: Setup, method: Method, backbone: Backbone) -> Run:
    dtype, route = backbone.precision, cpu_matmul.route(backbone.head.weight)
    dtype += "+w8a8" if backbone.w8a8 and backbone.dtype == torch.float32 else ""
    with reader_for(backbone, method) as reader:
        last = len(setup.ids) - 1
        losses: list[float] = []
        seconds, began = None, machine.clock(backbone.device)
        for start in range(0, last, method.segment):
            losses += reader.read(setup.ids, start, min(start + method.segment, last))
            if seconds is None and len(losses) + 1 >= setup.timed_tokens:
                elapsed = machine.clock(backbone.device) - began
                seconds = elapsed * setup.timed_tokens / (len(losses) + 1)
        total, ram = machine.clock(backbone.device) - began, machine.peak_ram_gb()
        afterwards = _afterwards(setup, backbone.model)
        if isinstance(method.learner, LoraSettings) and not all(map(math.isfinite, afterwards)):
            raise diverged(method.learner)
        return Run(
            losses, afterwards, seconds or total, total, reader.parameters, ram, dtype, route
        )


@contextmanager
def _route(setup: Setup) -> Iterator[None]:
    own = cpu_matmul.ROUTE
    cpu_matmul.ROUTE = "stock" if setup.stock_route else own
    try:
        yield
    finally:
        cpu_matmul.ROUTE = own


def _load(setup: Setup) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load the bare model, and warm up its threads and kernels with a short pass."""
    torch.set_num_threads(setup.threads)
    model, tokenizer = load_pretrained(setup.model, setup.device, setup.dtype)
    stock_pass(model, _tensor(setup, setup.ids[:_WARM_UP_TOKENS]), setup.window)
    return model, tokenizer


def _afterwards(setup: Setup, model: nn.Module) -> list[float]:
    if not setup.ids_afterwards:
        return []
    return piecewise_losses(model, _tensor(setup, setup.ids_afterwards), setup.window).tolist()


def _tensor(setup: Setup, ids: list[int]) -> Tensor:
    return torch.tensor(ids, device=setup.device)

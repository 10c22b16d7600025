"""The device's benchmarks. Each repeats one step of work for a set time, after a warm-up.

Modules that need more than torch and transformers are imported by the benchmarks that use them.
"""

import gc
import platform
import random
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cache, wraps
from itertools import chain, count, repeat

import torch

from locas import __version__
from locas.backbone import random_models
from locas.backbone.backbone import Backbone
from locas.backbone.devices import choose_device, choose_dtype, dtype_name
from locas.backbone.loading import load_pretrained
from locas.evals import machine
from locas.evals.device.jobs import Figures, Settings
from locas.learn.initialisers import new_memory
from locas.learn.learner import new_read_loop
from locas.memory.slots import Memory
from locas.recipe import Recipe

_LARGE = f"{random_models.PREFIX}qwen3-1.7b"
_LORA_RATE, _LORA_RANK = 5e-5, 64
_PROMPT_TOKENS, _NEW_TOKENS = 32, 64
_STATEMENTS = 32
_READ, _GENERATED = "tokens read", "tokens generated"
_random = random.Random(0)

Steps = Generator[int, None, None]
"""Does one step of work at a time, and yields the amount. The first step is the warm-up."""

Work = Callable[[Backbone], Steps]


def setup(settings: Settings) -> Figures:
    """Check the settings by loading the model, and describe what the jobs run on."""
    backbone = _backbone(settings)
    versions = {"locas": __version__, **machine.versions(), "Python": platform.python_version()}
    versions["torch"] = str(torch.__version__)  # which names the build too
    return {
        "Device": f"{backbone.device}, {machine.hardware(backbone.device)}",
        "Host": f"{platform.system()}, {machine.hardware(torch.device('cpu'))}",
        "Versions": ", ".join(map(" ".join, versions.items())),
        "Benchmarks": f"{backbone.name} in {dtype_name(backbone.dtype)}, with a window of "
        f"{backbone.new_cache().size:,} tokens, each timed for at least {settings.seconds:g} s",
    }


@cache
def _backbone(settings: Settings) -> Backbone:
    device = choose_device(settings.device)
    name = settings.model or (random_models.TINY if device.type == "cpu" else _LARGE)
    return Backbone(*load_pretrained(name, device, choose_dtype(settings.dtype, device)))


def _benchmark(unit: str) -> Callable[[Work], Callable[..., Figures]]:
    def decorate(steps: Work) -> Callable[..., Figures]:
        @wraps(steps)
        def job(settings: Settings) -> Figures:
            backbone = _backbone(settings)
            device, done, seconds = backbone.device, 0, 0.0
            _reset_memory(device)
            with closing(steps(backbone)) as running:
                next(running)
                began = machine.clock(device)
                while seconds < settings.seconds:
                    done += next(running)
                    seconds = machine.clock(device) - began
                return {"rate": done / seconds, "unit": unit, "memory": _memory(device)}

        return job

    return decorate


@_benchmark(_READ)
def stock_pass(backbone: Backbone) -> Steps:
    from locas.evals.baselines import hf_reference

    window = backbone.new_cache().size
    while True:
        hf_reference.stock_pass(backbone.model, _tensor(backbone, window), window)
        yield window


@_benchmark(_READ)
def reading(backbone: Backbone) -> Steps:
    return _reading(backbone, compile=False)


@_benchmark(_READ)
def compiled_reading(backbone: Backbone) -> Steps:
    return _reading(backbone, compile=True)


@_benchmark(_READ)
def temp_lora(backbone: Backbone) -> Steps:
    """As in `locas bench`, each half window is scored and then learned, after the half before."""
    from locas.evals.baselines import lora

    window = backbone.new_cache().size
    with lora.temp_lora(backbone.model, _LORA_RATE, _LORA_RANK, seed=0) as baseline:
        while True:
            yield len(baseline.learn(_tensor(backbone, window + 1), window // 2))


@_benchmark(_GENERATED)
def one_client(backbone: Backbone) -> Steps:
    return _serving(backbone, 1)


@_benchmark(_GENERATED)
def eight_clients(backbone: Backbone) -> Steps:
    return _serving(backbone, 8)


@_benchmark("drills")
def gradient_study(backbone: Backbone) -> Steps:
    from locas.evals.device.workloads import drills
    from locas.study.gradient.regulariser import reference_set
    from locas.study.gradient.resize import grow
    from locas.study.gradient.sampler import BatchSampler
    from locas.study.gradient.trainer import Trainer

    memory, reference = _short_memory(backbone), reference_set(backbone)
    grow(backbone, memory, _tensor(backbone, _PROMPT_TOKENS), 1)
    trainer = Trainer(backbone, memory, reference, seed=0)
    sampler = BatchSampler(backbone, drills(_STATEMENTS), seed=0)
    for due, batch in chain.from_iterable(map(sampler.batches, repeat(reference))):
        trainer.step(batch, 1.0)
        yield len(due)


@_benchmark("statements")
def direct_study(backbone: Backbone) -> Steps:
    from locas.evals.device.workloads import entries, random_writer
    from locas.study.config import DirectConfig

    writer, statements = random_writer(backbone, DirectConfig()), entries(8 * _STATEMENTS)
    for number in count():
        yield len(writer.write(statements[number % 8 :: 8]))


def _reading(backbone: Backbone, compile: bool) -> Steps:
    loop = new_read_loop(backbone, new_memory(backbone, Recipe()), None, compile)
    # The step is compiled once the window is full, and on CUDA it is captured two steps later.
    tokens = loop.cache.size + 4 * loop.chunk + 1
    while True:
        yield loop.run(iter(_ids(tokens)), None, None).tokens
        tokens = loop.cache.size


def _serving(backbone: Backbone, clients: int) -> Steps:
    """Each client has its own memory, and new prompts. The time includes the prompts' passes."""
    from locas.generate.engine import Engine, Generation
    from locas.generate.generation import Sampling

    def request(memory: Memory) -> Generation:
        return Generation(_ids(_PROMPT_TOKENS), lambda: memory, Sampling(_NEW_TOKENS))

    memories = [_short_memory(backbone) for _ in range(clients)]
    with closing(Engine(backbone, clients)) as engine:
        while True:
            engine.submit(requests := list(map(request, memories)), clients)
            yield sum(len(list(each)) for each in requests)


def _short_memory(backbone: Backbone) -> Memory:
    """A memory of the default size, which has read one chunk."""
    memory = new_memory(backbone, Recipe())
    new_read_loop(backbone, memory, None).run(iter(_ids(memory.recipe.chunk + 1)), None, None)
    return memory


def _ids(length: int) -> list[int]:
    return _random.choices(range(256), k=length)


def _tensor(backbone: Backbone, length: int) -> torch.Tensor:
    return torch.tensor(_ids(length), device=backbone.device)


def _reset_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif device.type == "mps":
        torch.mps.empty_cache()


def _memory(device: torch.device) -> str:
    """The most memory used, with the backbone's, as closely as the device reports it."""
    if device.type == "cuda":
        return f"{torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB at the peak"
    if device.type == "mps":
        return f"{torch.mps.driver_allocated_memory() / 1e9:.2f} GB held by the driver"
    ram = machine.peak_ram_gb()
    return f"{ram:.2f} GB at the process's peak so far" if ram else ""

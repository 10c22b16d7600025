"""The device's tests. Each runs a tiny random model there, and compares with float32 on the CPU.

An error is relative to the size of what is compared, so a device that did nothing scores about 1.
Modules that need more than torch and transformers are imported by the tests that use them.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial, wraps
from importlib.resources import files

import torch
from torch import Tensor

from locas.backbone import random_models
from locas.backbone.backbone import Backbone
from locas.backbone.devices import DTYPES, choose_device, has_native_bfloat16
from locas.evals.device.jobs import Figures, Settings
from locas.learn.batched import run_batched
from locas.learn.initialisers import new_memory
from locas.learn.learner import new_read_loop
from locas.learn.loop import ReadLoop, Scorer
from locas.memory.slots import Memory
from locas.recipe import Recipe

TOLERANCES = {"float32": 0.01, "bfloat16": 0.25}
_CPU = torch.device("cpu")
_RECIPE, _WINDOW = Recipe(chunk=64), 128
_READ_TOKENS, _NEW_TOKENS, _CLIENTS = 641, 12, 8
_MEMORY_GAIN = 100

Comparison = Callable[[Backbone, Backbone], float]
"""The error of a backbone on the device, given the same weights in float32 on the CPU."""


def _test(compare: Comparison, dtypes: Sequence[str] = tuple(DTYPES)) -> Callable[..., Figures]:
    """Make a job that runs the comparison in each of `dtypes` that Locas uses on the device."""

    @wraps(compare)
    def job(settings: Settings) -> Figures:
        device = choose_device(settings.device)
        usable = [name for name in dtypes if name == "float32" or has_native_bfloat16(device)]
        errors = {
            name: compare(tiny_backbone(device, DTYPES[name]), tiny_backbone(_CPU, torch.float32))
            for name in usable
        }
        return {"errors": {name: (error, TOLERANCES[name]) for name, error in errors.items()}}

    return job


def tiny_backbone(device: torch.device, dtype: torch.dtype) -> Backbone:
    """Weights are drawn on the CPU, since each device has its own random numbers, and rounded to
    bfloat16, so that both dtypes hold the same ones."""
    model, tokenizer = random_models.build(random_models.TINY, _CPU, torch.float32)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().to(dtype)
    torch.nn.Module.to(model, device)
    return Backbone(model, tokenizer)


@_test
def reading(backbone: Backbone, cpu: Backbone) -> float:
    """Compares each chunk's mean gain from learning, over five windows."""
    return _reading_error(cpu, 0, _read(backbone, 0)[1])


@partial(_test, dtypes=["float32"])  # each dtype would be compiled anew
def compiled_reading(backbone: Backbone, cpu: Backbone) -> float:
    return _reading_error(cpu, 0, _read(backbone, 0, compile=True)[1])


@_test
def batched_reading(backbone: Backbone, cpu: Backbone) -> float:
    loops = [new_read_loop(backbone, new_memory(backbone, _RECIPE), _WINDOW) for _ in range(3)]
    reads = [loop.steps(iter(_text(cpu, n)), None, None) for n, loop in enumerate(loops)]
    return _worst([_reading_error(cpu, n, done.losses) for n, done in run_batched(reads, 3)])


@_test
def generation(backbone: Backbone, cpu: Backbone) -> float:
    from locas.generate.generation import generate

    memory, prompt = _strong_memory(cpu, 0), _prompts(cpu)[0]
    with backbone.use_adapter(_copy_on(backbone, memory)):
        reply = list(generate(backbone, backbone.new_cache(), prompt, 4 * _NEW_TOKENS, 0.0))
    return _greedy_error(cpu, memory, prompt, reply, 4 * _NEW_TOKENS)


@_test
def batched_generation(backbone: Backbone, cpu: Backbone) -> float:
    """The server's continuous batching. The clients have two memories, or none."""
    from locas.generate.engine import Engine, Generation
    from locas.generate.generation import Sampling

    memories = [_strong_memory(cpu, 0), _strong_memory(cpu, 1), None]
    clients = [(memories[n % 3], prompt) for n, prompt in enumerate(_prompts(cpu))]
    requests = [
        Generation(prompt, partial(_copy_on, backbone, memory), Sampling(_NEW_TOKENS))
        for memory, prompt in clients
    ]
    with closing(Engine(backbone, _CLIENTS)) as engine:
        engine.submit(requests, 0)
        replies = [list(request) for request in requests]
    pairs = zip(clients, replies, strict=True)
    return _worst([_greedy_error(cpu, *client, reply, _NEW_TOKENS) for client, reply in pairs])


@_test
def shared_prefix(backbone: Backbone, cpu: Backbone) -> float:
    from locas.generate.batches import continue_all

    memory, prompts = _strong_memory(cpu, 0), [_text(cpu, 1)[:32] + own for own in _prompts(cpu)]
    with backbone.use_adapter(_copy_on(backbone, memory)):
        pairs = zip(prompts, continue_all(backbone, prompts, _NEW_TOKENS), strict=True)
    return _worst([_greedy_error(cpu, memory, *pair, _NEW_TOKENS) for pair in pairs])


@_test
def gradient_study(backbone: Backbone, cpu: Backbone) -> float:
    """Compares how far a short study lowers each drill's mean loss."""
    from locas.evals.device.workloads import drills
    from locas.study.base import tokenise_drill
    from locas.study.config import GradientConfig, StudyConfig
    from locas.study.gradient import GradientStudy

    brief = GradientConfig(block_slots=32, epochs=2, min_steps=6, chat_tokens=8, prose_tokens=8)
    method, own = GradientStudy(StudyConfig(gradient=brief)), drills(3)
    examples = [tokenise_drill(cpu, drill) for drill in own]

    @torch.no_grad()
    def losses(on: Backbone) -> Tensor:
        means = []
        for each in examples:
            ids, count = torch.tensor(each.prompt + each.reply, device=on.device), len(each.reply)
            hidden = on.run(ids[:-1], on.new_cache())
            means.append(on.head.losses(hidden[-count:], ids[-count:]).mean())
        return torch.stack(means)

    def gains(on: Backbone) -> Tensor:
        before, memory = losses(on), new_memory(on, _RECIPE)
        with on.use_adapter(memory):
            method.train(on, memory, own, lambda _: None, lambda _: None)
            return before - losses(on)

    return _relative_error(gains(backbone), gains(cpu))


@_test
def direct_study(backbone: Backbone, cpu: Backbone) -> float:
    """Compares the slots that are written from a random circuit, and their output."""
    from locas.evals.device.workloads import entries, random_writer
    from locas.memory.direct import DirectSlots
    from locas.study.config import DirectConfig

    inputs = 4 * torch.randn(64, cpu.hidden_size, generator=torch.Generator().manual_seed(0))

    def written(on: Backbone) -> list[Tensor]:
        writer = random_writer(on, DirectConfig(max_prompts=3))
        slots = DirectSlots(writer.circuit, writer.write(entries(4)))
        output = slots.output(on.depth - 1, inputs.to(on.device), torch.relu)
        rows = slots.rows(on.depth - 1)
        output = torch.zeros_like(inputs) if output is None else output
        return [slots.statements.addresses, rows.keys, rows.values, output]

    return _worst(list(map(_relative_error, written(backbone), written(cpu))))


@partial(_test, dtypes=["float32"])
def calibration(backbone: Backbone, cpu: Backbone) -> float:
    """Compares the primer and mean states of a brief calibration.

    Random weights leave its other vectors ill-determined, so those need only be finite.
    """
    from locas.evals.device.workloads import brief_calibration

    ours, theirs = brief_calibration(backbone), brief_calibration(cpu)
    if not all(tensor.isfinite().all() for tensor in ours.tensors().values()):
        return torch.nan
    names = ("primer", "question_mean", "statement_mean")
    return _worst([_relative_error(getattr(ours, n), getattr(theirs, n)) for n in names])


def _text(backbone: Backbone, number: int) -> list[int]:
    ids = backbone.tokens.encode(files("locas.evals").joinpath("general.txt").read_text("utf-8"))
    return ids[number * _READ_TOKENS :][:_READ_TOKENS]


def _prompts(backbone: Backbone) -> list[list[int]]:
    return [_text(backbone, 2)[50 * n :][: 8 + 5 * n] for n in range(_CLIENTS)]


def _read(backbone: Backbone, text: int, compile: bool = False) -> tuple[Memory, list[float]]:
    memory = new_memory(backbone, _RECIPE)
    loop = new_read_loop(backbone, memory, _WINDOW, compile)
    return memory, loop.run(iter(_text(backbone, text)), None, None).losses


def _strong_memory(cpu: Backbone, text: int) -> Memory:
    """A memory with its output scaled up, since a short read alone changes few greedy tokens."""
    memory, ids = new_memory(cpu, _RECIPE), _text(cpu, text)[: _WINDOW + 1]
    new_read_loop(cpu, memory, _WINDOW).run(iter(ids), None, None)
    memory.scales = _MEMORY_GAIN * memory.scales
    return memory


def _copy_on(backbone: Backbone, memory: Memory | None) -> Memory | None:
    """The memory after a trip through its file format, on the backbone's device."""
    return memory and Memory.from_bytes(memory.to_bytes(), "A memory").to(backbone.device)


def _reading_error(cpu: Backbone, text: int, losses: list[float]) -> float:
    scoring = ReadLoop(cpu, Scorer(cpu), cpu.new_cache(_WINDOW), _RECIPE.chunk)
    bare = torch.tensor(scoring.run(iter(_text(cpu, text)), None, None).losses)
    gains = (bare - torch.tensor(each) for each in (losses, _read(cpu, text)[1]))
    return _relative_error(*(each.view(-1, _RECIPE.chunk).mean(1) for each in gains))


@torch.no_grad()
def _greedy_error(
    cpu: Backbone, memory: Memory | None, prompt: list[int], reply: list[int], length: int
) -> float:
    """The furthest that a token of the reply lies below the best logit of a stock pass on the CPU,
    as a share of the best's lead over the mean. Rounding may break a near tie either way."""
    if len(reply) != length:
        return torch.inf
    with cpu.use_adapter(memory):
        logits = cpu.model(torch.tensor([prompt + reply[:-1]])).logits[0, -length:]
    best, chosen = logits.amax(1), logits[range(length), reply]
    return float(((best - chosen) / (best - logits.mean(1))).max())


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.cpu().float() - expected.float()).norm() / expected.float().norm())


def _worst(errors: Sequence[float]) -> float:
    """The largest, or NaN if there is one, which `max` may pass over."""
    return float(torch.tensor(errors).max())

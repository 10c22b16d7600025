"""MPS's bucketing of lengths, switched on for the CPU."""

from itertools import islice

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from locas.backbone import buckets
from locas.backbone.backbone import Backbone
from locas.evals.device.workloads import drills, entries, random_writer
from locas.learn.initialisers import new_memory
from locas.recipe import Recipe
from locas.study.config import DirectConfig, GradientConfig
from locas.study.gradient.regulariser import reference_set
from locas.study.gradient.resize import grow
from locas.study.gradient.sampler import BatchSampler
from locas.study.gradient.trainer import Trainer

CONFIG = GradientConfig(block_slots=16, chat_tokens=8, prose_tokens=8, batch_size=6)
COPIES = ("cat", "stack", "clone", "copy_", "_to_copy", "_unsafe_view")


class Shapes(TorchDispatchMode):
    """Collects each operator that computes floats, with the shapes of its arguments."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        floats = any(torch.is_tensor(t) and t.is_floating_point() for t in tree_leaves(output))
        if floats and not operator.is_view and operator.overloadpacket.__name__ not in COPIES:
            self.seen.add((operator, *(t.shape for t in tree_leaves(args) if torch.is_tensor(t))))
        return output


def gradient_steps(backbone, count):
    """Yields the study slots' change so far, after each step."""
    memory, reference = new_memory(backbone, Recipe()), reference_set(backbone, config=CONFIG)
    grow(backbone, memory, torch.arange(2, 60), 1, CONFIG)
    start, trainer = memory.stacked(), Trainer(backbone, memory, reference, 0, CONFIG)
    for _, batch in islice(BatchSampler(backbone, drills(60), 0, CONFIG).batches(reference), count):
        trainer.step(batch, 1.0)
        yield memory.stacked() - start


def direct_steps(backbone, count):
    """Yields the slots of each batch of statements."""
    writer = random_writer(backbone, DirectConfig(max_prompts=3, cues=2, push_rivals=4))
    statements = entries(4 * count)
    for start in range(0, len(statements), 4):
        own = writer.write(statements[start : start + 4])
        readouts = own.readouts * own.readout_scales[:, None]
        yield own.addresses.float(), readouts, own.pushes * own.push_scales[:, None]


def with_and_without(monkeypatch, run):
    without = run()
    monkeypatch.setattr(buckets, "DEVICES", {"cpu"})
    return run(), without


def test_a_bucket_adds_less_than_half_and_only_on_mps():
    sizes = {n: buckets.bucket(n, torch.device("mps")) for n in range(1, 4097)}
    assert all(n <= size < 1.5 * n for n, size in sizes.items())
    assert len(set(sizes.values())) == 24
    assert buckets.bucket(100, torch.device("cuda")) == 100


@pytest.mark.parametrize("variant", tiny.variants(["llama", "gpt-oss", "lfm2"]))
def test_gradient_study_takes_the_same_steps(variant, monkeypatch):
    backbone = Backbone(tiny.model(variant), tiny.tokenizer())
    ours, theirs = with_and_without(monkeypatch, lambda: list(gradient_steps(backbone, 3))[-1])
    for matrix, expected in zip(ours, theirs, strict=True):
        assert (matrix - expected).norm() < 1e-3 * expected.norm()


def test_direct_study_writes_the_same_slots(monkeypatch):
    backbone = Backbone(tiny.model(), tiny.tokenizer())
    ours, theirs = with_and_without(monkeypatch, lambda: next(direct_steps(backbone, 1)))
    for matrix, expected in zip(ours, theirs, strict=True):
        assert (matrix - expected).norm() < 1e-3 * expected.norm()


def test_calibration_gets_the_same_states_of_texts(monkeypatch):
    runner = random_writer(Backbone(tiny.model(), tiny.tokenizer()), DirectConfig()).runner
    texts = [list(range(2, 2 + length)) for length in (30, 7, 12)]
    torch.testing.assert_close(*with_and_without(monkeypatch, lambda: runner.text_states(texts, 3)))


@pytest.mark.slow
@pytest.mark.parametrize("steps", [gradient_steps, direct_steps])
def test_later_steps_bring_few_new_shapes(steps, monkeypatch):
    backbone = Backbone(tiny.model(), tiny.tokenizer())

    def new_in_the_second_half():
        running = steps(backbone, 12)
        next(running)
        with Shapes() as shapes:
            counts = [len(shapes.seen) for _ in running]
        return counts[-1] - counts[len(counts) // 2]

    bucketed, exact = with_and_without(monkeypatch, new_in_the_second_half)
    assert 3 * bucketed < exact

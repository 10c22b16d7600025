"""A whole study: write what is missing, train on what is due, and test what stuck."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from locas.backbone.frozen import Backbone
from locas.errors import LocasError, require_at_least
from locas.memory.slots import Memory
from locas.recall.batches import answer_all
from locas.sources.shelf import Drill, Shelf
from locas.sources.words import contains
from locas.study.growth import grow
from locas.study.guard import guard_for
from locas.study.packing import BATCH, Packer, check_fits, example_of
from locas.study.training import Trainer, pace
from locas.study.writing import Writer

MOST_EFFORT = 16
TEST_QUESTIONS, TEST_TOKENS = 16, 40


@dataclass(frozen=True)
class Plan:
    effort: float
    examples: Sequence[Drill] = ()
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least("The seed", self.seed, 0)
        if type(self.effort) not in (int, float) or not 0 < self.effort <= MOST_EFFORT:
            raise LocasError(
                f"The effort must be above 0 and at most {MOST_EFFORT}, not {self.effort!r}."
            )


@dataclass(frozen=True)
class StudyProgress:
    stage: Literal["writing", "guarding", "training", "testing"]
    done: int
    total: int


@dataclass(frozen=True)
class StudyReport:
    drills: int  # that this call trained on
    written: int
    rejected: int  # as not borne out by the source
    seconds: float
    questions: int  # in the self-test, none of which was trained on
    right: int
    right_bare: int  # with the memory disabled


def study(
    backbone: Backbone,
    memory: Memory,
    shelf: Shelf,
    writer: Writer,
    plan: Plan,
    learned: Callable[[Sequence[int]], None],
    progress: Callable[[StudyProgress], None] | None,
) -> StudyReport:
    """`learned` is told the drills of each step, and keeps that with the weights."""
    began, topics = time.perf_counter(), shelf.topics()
    effort, examples, seed = plan.effort, plan.examples, plan.seed
    progress = progress or (lambda _: None)
    if not topics and not examples and not shelf.drills():
        raise LocasError(
            "There is nothing to study. Read a source first, or give examples. "
            "A memory that came from a file has no sources."
        )
    for drill in examples:
        check_fits(backbone, drill)
    shelf.add_drills(None, examples)

    before = len(shelf.drills())
    wanting = [
        t for t in topics if t.effort < effort or (writer.taught and t.writer != writer.name)
    ]
    for done, topic in enumerate(wanting):
        progress(StudyProgress("writing", done, len(wanting)))
        so_far = topic.effort if topic.writer == writer.name else 0
        drills = writer.write(topic.excerpt, so_far, effort)
        shelf.add_drills(replace(topic, effort=effort, writer=writer.name), drills)

    drills = shelf.drills()
    trained = train(
        backbone, memory, [d for d in drills if not d.held_out], seed, learned, progress
    )
    held = [drill for drill in drills if drill.held_out]
    test = random.Random(seed).sample(held, min(len(held), TEST_QUESTIONS))
    progress(StudyProgress("testing", 0, len(test)))
    right = _right(backbone, test)
    with backbone.adding(None):
        right_bare = _right(backbone, test)
    seconds, written = time.perf_counter() - began, len(drills) - before
    return StudyReport(trained, written, writer.rejected, seconds, len(test), right, right_bare)


def train(
    backbone: Backbone,
    memory: Memory,
    drills: Sequence[Drill],
    seed: int,
    learned: Callable[[Sequence[int]], None],
    progress: Callable[[StudyProgress], None],
) -> int:
    """Give the drills the passes that they lack, and return how many lacked any.

    A drill's passes are kept with the weights, so a stopped study needs no other state.
    """
    seed += sum(drill.passes for drill in drills)
    packer = Packer(backbone, drills, seed)
    if not packer.due:
        return 0
    total, done = sum(map(packer.passes, packer.due)), sum(drill.passes for drill in packer.due)
    progress(StudyProgress("guarding", 0, 1))
    guard = guard_for(backbone)
    sample = [
        t for d in packer.due[:: 1 + len(packer.due) // 16] for t in example_of(backbone, d).reply
    ]
    ids = (backbone.tokens.opening + sample)[: backbone.window(None).size // 2]
    grow(memory, backbone, guard, torch.tensor(ids, device=backbone.device), drills)
    trainer = Trainer(backbone, memory, guard, seed)
    for batch, pack in packer.packs(guard):
        progress(StudyProgress("training", done, total))
        trainer.step(pack, pace(done / total) * min(1, len(batch) / BATCH) ** 0.5)
        learned([drill.id for drill in batch])
        done += len(batch)
    return len(packer.due)


def _right(backbone: Backbone, test: Sequence[Drill]) -> int:
    prompts = [example_of(backbone, drill).prompt for drill in test]
    answers = answer_all(backbone, prompts, TEST_TOKENS)
    return sum(contains(said, drill.key) for said, drill in zip(answers, test, strict=True))

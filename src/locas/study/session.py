"""One study: generate the missing drills, fit the budget, train, and run the self-test."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from locas.backbone.backbone import Backbone
from locas.generate.batches import answer_all
from locas.memory.slots import Memory
from locas.study.base import OnStep, ProgressCallback, StudyMethod, StudyProgress, tokenise_drill
from locas.study.capacity import max_study_slots, not_superseded, unambiguous, within_budget
from locas.study.config import DEFAULTS, StudyConfig
from locas.study.direct import DirectStudy, keep_only, without_direct_slots
from locas.study.direct.calibration import structural_problem
from locas.study.gradient import GradientStudy
from locas.synthetic.base import DEFAULT_STORED_NAME, BatchingGenerator, QuestionGenerator
from locas.text.records import USER_EXAMPLES, Drill, DrillStore, ExcerptRecord
from locas.text.words import contains


@dataclass(frozen=True)
class StudyReport:
    """What one call of `Model.study` did, and the result of its self-test."""

    drills: int  # drills that this call trained on
    written: int  # drills that this call generated
    rejected: int  # questions discarded as unsupported by their source
    seconds: float
    questions: int  # held-out drills in the self-test
    right: int  # right answers in the self-test
    right_bare: int  # right answers with the memory disabled
    retired: tuple[str, ...]  # the sources that the budget leaves to retrieval, whole or in part
    compressed: bool  # whether slots were removed to fit the budget
    fallback: str | None = None  # why the default method was replaced by gradient study, if it was


def check_method(backbone: Backbone, memory: Memory, method: StudyMethod | None) -> None:
    """Raise `LocasError` if the method, or else the default one, can't study this memory."""
    if method is not None:
        method.check(memory)
    elif structural_problem(backbone, DEFAULTS.direct):
        GradientStudy().check(memory)


def study(
    backbone: Backbone,
    memory: Memory,
    store: DrillStore,
    generator: QuestionGenerator,
    method: StudyMethod | None,
    config: StudyConfig,
    on_step: OnStep,
    progress: ProgressCallback,
) -> StudyReport:
    """Study the store's excerpts into `memory`, which must be the backbone's active adapter.

    With no `method`, it is direct study, or gradient study on a backbone where that doesn't work.
    """
    fallback = None if method else DirectStudy(config).problem(backbone, progress)
    method = method or (GradientStudy(config) if fallback else DirectStudy(config))
    method.check(memory)
    config = config.with_capacity(isinstance(method, DirectStudy))
    began = time.perf_counter()
    drills_before, rejected_before = len(store.drills()), generator.rejected
    all_records = store.excerpts()
    records = within_budget(all_records, max_study_slots(memory), config)
    _generate(store, records, generator, config, progress)

    drills = unambiguous(not_superseded(store.drills(), records, store.cache))
    training = [drill for drill in drills if not drill.held_out]
    keep_only(memory, training)
    kept, width = {record.id for record in records}, memory.width
    retired = [drill for drill in store.drills() if drill.epochs and drill.excerpt_id not in kept]
    texts = [record.excerpt.text for record in records]
    method.shrink(backbone, memory, texts, [d for d in training if d.epochs], retired, progress)
    compressed = memory.width < width
    store.retire([drill.id for drill in retired])
    trained = method.train(backbone, memory, training, on_step, progress)

    held_out = [drill for drill in drills if drill.held_out and config.sources is None]
    test = random.Random(config.seed).sample(held_out, min(len(held_out), config.test_questions))
    progress(StudyProgress("testing", 0, len(test)))
    right = _count_right(backbone, test, config.test_tokens)
    with backbone.use_adapter(None):
        right_bare = _count_right(backbone, test, config.test_tokens)
    return StudyReport(
        drills=trained,
        written=len(store.drills()) - drills_before,
        rejected=generator.rejected - rejected_before,
        seconds=time.perf_counter() - began,
        questions=len(test),
        right=right,
        right_bare=right_bare,
        retired=tuple(dict.fromkeys(r.excerpt.source for r in all_records if r.id not in kept)),
        compressed=compressed,
        fallback=fallback,
    )


def trainable(store: DrillStore, memory: Memory) -> list[Drill]:
    """The drills that the memory's gradient-trained slots are to know."""
    records = within_budget(
        store.excerpts(), max_study_slots(memory), DEFAULTS.with_capacity(bool(memory.direct))
    )
    drills = unambiguous(not_superseded(store.drills(), records, store.cache))
    return without_direct_slots(memory, [drill for drill in drills if not drill.held_out])


def _generate(
    store: DrillStore,
    records: Sequence[ExcerptRecord],
    generator: QuestionGenerator,
    config: StudyConfig,
    progress: ProgressCallback,
) -> None:
    def needs_drills(record: ExcerptRecord) -> bool:
        if config.sources is not None:
            return record.source in config.sources and not record.generator
        # Any generator but the default was asked for, so it also covers what another has covered.
        switched = generator.name not in (DEFAULT_STORED_NAME, record.generator)
        return record.generator != USER_EXAMPLES and (record.effort < config.effort or switched)

    pending = list(filter(needs_drills, records))
    requests = [
        (record.excerpt, record.effort if record.generator == generator.name else 0, config.effort)
        for record in pending
    ]
    size = config.questions.batch_excerpts
    for done, record in enumerate(pending):
        progress(StudyProgress("writing", done, len(pending)))
        if done % size == 0 and isinstance(generator, BatchingGenerator):
            generator.prepare(requests[done : done + size])
        drills = generator.write(*requests[done])
        store.add_drills(replace(record, effort=config.effort, generator=generator.name), drills)


def _count_right(backbone: Backbone, test: Sequence[Drill], max_tokens: int) -> int:
    answers = answer_all(backbone, [tokenise_drill(backbone, d).prompt for d in test], max_tokens)
    return sum(
        contains(answer, drill.answer_span) for answer, drill in zip(answers, test, strict=True)
    )

"""Reading and studying, for a memory and the keeper of its sources."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from locas.backbone.frozen import Backbone
from locas.errors import LocasError
from locas.learn.learner import new_reading
from locas.learn.reading import Progress, Reading, Steps, alone, total
from locas.memory.slots import Memory
from locas.model.keeper import Keeper
from locas.sources.files import STDIN_NAME, TextFile
from locas.sources.turns import Turn
from locas.store.catalogue import Catalogue, Source
from locas.store.intake import Label
from locas.store.snapshots import WHOLE
from locas.study.rehearsal import StudyProgress, Tell
from locas.study.session import Plan, StudyReport, study
from locas.study.training import check_trainable
from locas.study.writing import Writer


@dataclass(frozen=True)
class Parts:
    backbone: Backbone
    memory: Memory
    keeper: Keeper

    def new_reading(self, window: int | None, compile: bool = False) -> Reading:
        return new_reading(self.backbone, self.memory, window, compile)


def label_for(text: object, name: str | None, date: str | None) -> Label:
    """Only a text with a name of its own can be the new version of another."""
    if isinstance(text, TextFile):
        name = name or text.name
        return Label(name, date, text.places, replaces=name != STDIN_NAME)
    return Label(name or "text", date, replaces=bool(name))


def accept(catalogue: Catalogue, text: Iterable[str], label: Label) -> list[Source]:
    """The sources that it comes to. Chat history is many, of which some may have come before."""
    if not (isinstance(text, TextFile) and text.turns):
        return [catalogue.accept(text, label)]
    return [source for source in catalogue.accept_turns(text.turns, label) if not source.finished]


def remember(keeper: Keeper, memory: Memory, turns: Sequence[Turn]) -> int:
    """Accept the new turns of a live chat, under a name for their day."""

    def add(catalogue: Catalogue) -> int:
        latest = max((source.id for source in catalogue.sources(True)), default=0)
        accepted = catalogue.accept_turns(turns, Label(f"chat {turns[0].date}", queued=True))
        return sum(source.id > latest for source in accepted)

    return keeper.accept(memory, add) if turns else 0


def read_sources(
    parts: Parts,
    sources: Sequence[Source],
    start: Callable[[], Reading],
    limit: int | None,
    progress: Callable[[Progress], None] | None,
) -> Steps:
    """One after another, each in a window of its own. `limit` and `progress` count them as one."""
    reports, behind = [], 0

    def told(now: Progress) -> None:
        if progress is not None:
            progress(replace(now, place=behind + now.place))

    for source in sources:
        if (left := None if limit is None else limit - behind) is None or left >= 2:
            reports.append(
                (yield from parts.keeper.reading(parts.memory, source, start(), left, told))
            )
            behind += source.tokens + reports[-1].tokens
    return total(reports)


def read_what_is_owed(parts: Parts, progress: Tell) -> None:
    owed = [source for source in parts.keeper.catalogue.sources() if source.owed]
    for done, source in enumerate(owed):
        progress(StudyProgress("reading", done, len(owed)))
        limit = None if source.goal == WHOLE else source.goal
        alone(parts.keeper.reading(parts.memory, source, parts.new_reading(None), limit, None))


def study_sources(
    parts: Parts, writer: Writer, plan: Plan, budget: int | None, progress: Tell
) -> StudyReport:
    backbone, memory, catalogue = parts.backbone, parts.memory, parts.keeper.catalogue
    check_trainable(memory)
    queued = [source.id for source in catalogue.sources() if source.queued]
    read_what_is_owed(parts, progress)
    if not catalogue.shelf.topics():
        raise LocasError(
            "There is nothing to study. Read a source first, or give examples. "
            "A memory that came from a file has no sources."
        )
    with parts.keeper.studying(memory) as learned:
        memory.recipe = replace(memory.recipe, budget=budget or memory.recipe.budget)
        report = study(backbone, memory, catalogue.shelf, writer, plan, learned, progress)
    catalogue.set_queued(queued if plan.sources is None else plan.sources, False)
    return report


def catch_up(parts: Parts, progress: Tell, writer: Writer | None = None) -> None:
    """Learn all that has been accepted or is owed. Nothing else is studied."""
    catalogue = parts.keeper.catalogue
    queued = [source.id for source in catalogue.sources() if source.queued]
    if queued and parts.memory.recipe.write == "backprop":
        writer = writer or Writer(parts.backbone, None, None, 0)
        study_sources(parts, writer, Plan(sources=queued), None, progress)
    else:
        read_what_is_owed(parts, progress)
        catalogue.set_queued(queued, False)

"""Removes sources for real: the weights go back to before them, and relearn the rest."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from sqlite3 import Connection

from locas.memory.slots import Memory
from locas.model.keeper import Keeper
from locas.model.learning import Parts, catch_up
from locas.store import catalogue, history, snapshots
from locas.study.rehearsal import Tell


@dataclass(frozen=True)
class Cost:
    """What has to be learned again."""

    tokens: int
    drills: int


def cost(keeper: Keeper, memory: Memory, sources: Collection[int]) -> Cost:
    snapshot = keeper.innocent_of(memory, sources).snapshot
    with keeper.catalogue.database.connect() as database:
        return Cost(*snapshots.owed(database, snapshot, sources))


def erase(keeper: Keeper, memory: Memory, sources: Collection[int]) -> Memory:
    """In one transaction, which leaves the other sources owed. It gives the weights that remain."""
    innocence = keeper.innocent_of(memory, sources)
    clean = replace(
        innocence.memory, recipe=replace(innocence.memory.recipe, budget=memory.recipe.budget)
    )

    def change(database: Connection) -> None:
        snapshots.rewind(database, innocence.snapshot)
        catalogue.delete(database, sources)
        history.drop_all_but(database, innocence.versions)

    keeper.commit(clean, "forget", change)
    return clean


def forget(parts: Parts, sources: Collection[int], progress: Tell) -> None:
    """Nothing changes until all is relearned."""
    memory, before = parts.memory, copy.copy(parts.memory)

    def prepare(other: Keeper) -> None:
        memory.become(erase(other, memory, sources))

    try:
        with parts.keeper.aside(f"forget {sorted(sources)}", prepare) as other:
            memory.become((other.latest() or memory).to(parts.backbone.device))
            catch_up(replace(parts, keeper=other), progress)
    except BaseException:
        memory.become(before)
        raise

"""Direct study: writes each statement's slots in closed form, with no training and no replay."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from locas.backbone.backbone import Backbone
from locas.errors import LocasError
from locas.learn.footprint import backbone_bytes
from locas.memory.direct import DirectSlots
from locas.memory.slots import Memory
from locas.study.base import OnStep, ProgressCallback, StudyProgress
from locas.study.config import DEFAULTS, StudyConfig
from locas.study.direct.calibration import calibration_for, structural_problem
from locas.study.direct.entries import Entry, entry_of, group_drills
from locas.study.direct.states import Runner
from locas.study.direct.writing import Writer
from locas.study.gradient import GradientStudy
from locas.synthetic.t5 import T5_BYTES
from locas.text.records import Drill

_CHARS_PER_TOKEN_SLOT = 5

Pending = tuple[Entry, list[Drill]]


@dataclass(frozen=True)
class DirectStudy:
    """Gives each statement an address slot and token slots, which `memory.direct` describes.

    Let e(t), of shape (hidden,), be the centred state of the primed probe after a text t. A
    statement's address key is linear discriminant analysis on its own words:

        k = S^-1 (e(statement) + sum of e(cue) + sum of e(question)),    each term normalised,

    where S is the covariance of e over the calibration's questions and the source's cues. The slot
    adds relu(k . e(q) - threshold)^2 times the statement's pointer, for a user's question q.

    Let X, (prompts * tokens, hidden), be the last FFN's inputs on the statement after its pointer,
    and Y its one-hot next tokens. The token slots' keys U, (hidden, distinct tokens), minimise

        |X U - Y|^2 + ridge * n * tr(U^T N U),

    where N is the covariance of those inputs across prompts. Both come from the bare backbone, so
    a statement's slots depend on nothing else that the memory holds.
    """

    config: StudyConfig = DEFAULTS

    def problem(self, backbone: Backbone, progress: ProgressCallback) -> str | None:
        """Why the method doesn't work on this backbone, if so. The first call may calibrate."""
        config = self.config.direct
        return structural_problem(backbone, config) or calibration_for(
            backbone, config, progress
        ).problem(config)

    def check(self, memory: Memory) -> None:
        """Any memory will do, since direct slots lie beside its own."""

    def shrink(
        self,
        backbone: Backbone,
        memory: Memory,
        texts: Sequence[str],
        kept: Sequence[Drill],
        retired: Sequence[Drill],
        progress: ProgressCallback,
    ) -> None:
        """Refit reading's and gradient study's slots, if they are over the budget."""
        if memory.width > memory.recipe.budget:
            GradientStudy(self.config).shrink(
                backbone, memory, texts, without_direct_slots(memory, kept), [], progress
            )

    def train(
        self,
        backbone: Backbone,
        memory: Memory,
        drills: Sequence[Drill],
        on_step: OnStep,
        progress: ProgressCallback,
    ) -> int:
        """Write the entries that are new, or that have new questions."""
        writer = self._writer(backbone, memory, progress)
        longest = self.config.direct.calibration.max_reply_tokens

        def fits(reply: str) -> bool:
            return len(writer.runner.reply(reply)) <= longest

        # A reply that depends on earlier turns, or that is too long to recite, needs training.
        dense = {d.id: d for d in drills if d.given and (len(d.messages) > 1 or not fits(d.reply))}
        written, due = memory.direct.ids if memory.direct else set(), []
        for entry, own in group_drills(drill for drill in drills if drill.id not in dense):
            new = [drill.id for drill in own if not drill.epochs]
            if entry.id in written and len(new) == len(own):  # another source has the statement
                on_step(new)
            elif new or not (entry.id in written or memory.studied):
                due.append((entry, own))
        done = learned = 0
        for batch in _batches(due, self.config.direct.batch_statements):
            progress(StudyProgress("training", done, len(due)))
            statements = writer.write([part for entry, _ in batch for part in entry.parts(fits)])
            slots = DirectSlots(writer.circuit, statements)
            memory.direct = DirectSlots.join([memory.direct, slots]) if memory.direct else slots
            on_step(new := [drill.id for _, own in batch for drill in own])
            done, learned = done + len(batch), learned + len(new)
        if dense:
            # Replay covers only these, so the drills that trained those slots before are added.
            dense |= {d.id: d for d in without_direct_slots(memory, drills) if d.epochs}
            gradient = GradientStudy(self.config)
            gradient.check(memory)
            learned += gradient.train(backbone, memory, list(dense.values()), on_step, progress)
        return learned

    def peak_bytes(self, backbone: Backbone, slots: int) -> int:
        """Estimate the RAM of a study with T5 loaded, once the budget of `slots` is full."""
        config, hidden = self.config.direct, backbone.hidden_size
        # A token slot takes a byte per dimension, and a checkpoint holds three copies.
        held = 3 * slots * config.chars_per_slot // _CHARS_PER_TOKEN_SLOT * hidden
        unembedding = 4 * backbone.head.weight.numel()
        batch = 4 * config.batch_tokens * (2 * backbone.depth * hidden + 3 * backbone.ffn_width)
        return backbone_bytes(backbone) + T5_BYTES + held + 2 * unembedding + batch

    def _writer(self, backbone: Backbone, memory: Memory, progress: ProgressCallback) -> Writer:
        if problem := self.problem(backbone, progress):
            raise LocasError(
                f"Direct study doesn't work on {backbone.name}: {problem}. Use the gradient method."
            )
        config = self.config.direct
        calibration = calibration_for(backbone, config, progress)
        if own := memory.direct and memory.to(backbone.device).direct:
            circuit = own.circuit
            if not circuit.matches(calibration.circuit):  # it was studied on another machine
                calibration = calibration_for(backbone, config, progress, circuit.primer)
            if not circuit.matches(calibration.circuit) or calibration.problem(config):
                raise LocasError(
                    "The memory was studied with other calibration settings. Use `locas rebuild` "
                    "to study its sources again, or use the gradient method."
                )
        else:
            threshold = [config.threshold, config.threshold_slope]
            circuit = replace(
                calibration.circuit, threshold=calibration.circuit.threshold.new_tensor(threshold)
            )
        runner = Runner(backbone, config.batch_tokens)
        return Writer(runner, circuit, calibration.statistics, config, self.config.seed)


def default_peak_bytes(backbone: Backbone, slots: int) -> int:
    """Estimate the RAM of the method that study is likely to choose for this backbone."""
    method = GradientStudy() if structural_problem(backbone, DEFAULTS.direct) else DirectStudy()
    return method.peak_bytes(backbone, slots)


def keep_only(memory: Memory, drills: Sequence[Drill]) -> None:
    """Remove the direct slots that came from a source and that none of `drills` needs."""
    if memory.direct:
        memory.direct = memory.direct.keeping({entry_of(drill).id for drill in drills})


def carry_over(
    memory: Memory, earlier: Memory, drills: Sequence[Drill], sources: Collection[int]
) -> set[int]:
    """Give `earlier`, which never saw `sources`, the direct slots of all other sources in `memory`.

    A statement that is in `sources` too is left to be written again, since its address may depend
    on them. Returns the ids of the drills whose slots were carried over.
    """
    tainted = {entry_of(drill).id for drill in drills if drill.source in sources}
    others = [drill for drill in drills if drill.source not in sources]
    ids = {entry_of(drill).id for drill in others} - tainted
    if carried := memory.direct and memory.direct.keeping(ids):
        earlier.direct = DirectSlots.join([earlier.direct, carried]) if earlier.direct else carried
    keep_only(earlier, others)
    return {d.id for d in others if d.epochs and carried and entry_of(d).id in carried.ids}


def without_direct_slots(memory: Memory, drills: Sequence[Drill]) -> list[Drill]:
    """The drills that have no direct slots, and so rely on the memory's other slots."""
    written = memory.direct.ids if memory.direct else set()
    return [drill for drill in drills if entry_of(drill).id not in written]


def _batches(due: Sequence[Pending], size: int) -> Iterator[list[Pending]]:
    """Batches of at most `size` entries. A source is only cut if it is longer, and then evenly."""
    batch: list[Pending] = []
    for _, run in groupby(due, lambda pending: pending[0].source):
        own = list(run)
        count = -(-len(own) // size)
        for part in (
            own[n * len(own) // count : (n + 1) * len(own) // count] for n in range(count)
        ):
            if len(batch) + len(part) > size:
                yield batch
                batch = []
            batch += part
    if batch:
        yield batch

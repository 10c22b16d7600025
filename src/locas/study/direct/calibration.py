"""A backbone's calibration for direct study: computed once, self-checked, and cached on disk."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from locas.atomic import lock, write_whole
from locas.backbone.backbone import Backbone
from locas.backbone.sublayers import missing_sublayers
from locas.errors import StorageError
from locas.generate.batches import continue_all
from locas.generate.turns import find_probe
from locas.memory import file
from locas.memory.direct import Circuit, DirectSlots
from locas.memory.slots import ACTIVATIONS
from locas.study.base import ProgressCallback, StudyProgress
from locas.study.config import DirectConfig
from locas.study.direct.corpus import FILES, Corpus, read_file
from locas.study.direct.entries import Entry
from locas.study.direct.fitting import fit_addressing, fit_recitation
from locas.study.direct.states import Runner
from locas.study.direct.writing import Statistics, Writer

_VERSION = 1  # of the method. Raise it when a change in the code outdates cached calibrations
_MIN_DEPTH = 8
# Training a primer amplifies rounding, so each machine would find another, and their memories could
# not be merged. These are by `calibration_key`, and `benchmarks/fit_primers.py` trains them.
PRIMERS = Path(__file__).with_name("primers.safetensors")
_CHECKED_PASSAGES, _CHECKED_PROMPTS, _CHECKED_TOKENS = 3, 12, 12


@dataclass(frozen=True)
class Calibration:
    circuit: Circuit
    statistics: Statistics
    recited: float  # the self-check's share of questions that got their statement verbatim
    drift: float  # and its KL divergence on general replies, in nats per token

    def problem(self, config: DirectConfig) -> str | None:
        if not self.recited >= config.calibration.min_recited:
            return f"it recited only {self.recited:.0%} of the self-check's statements"
        if not self.drift <= config.calibration.max_drift:
            return f"the self-check's general replies drifted by {self.drift:.2f} nats"
        return None


def structural_problem(backbone: Backbone, config: DirectConfig) -> str | None:
    """Why direct study can't work on this backbone, as far as can be told with no calibration."""
    if problem := missing_sublayers(backbone):
        return problem
    if backbone.depth < _MIN_DEPTH or backbone.hidden_size < 3 * config.calibration.code_size:
        return "it is too small"
    if find_probe(backbone.tokens) is None:
        return "its prompts have no token that only follows a question"
    return None


def calibration_for(
    backbone: Backbone,
    config: DirectConfig,
    progress: ProgressCallback,
    primer: Tensor | None = None,
) -> Calibration:
    """Load the backbone's calibration, or make it. A second process waits for the first.

    It is made for `primer`, or else for the package's primer, or else a primer is trained.
    """
    key = calibration_key(backbone, config)
    primer = safetensors.torch.load_file(PRIMERS).get(key) if primer is None else primer
    path = _cache_path(key if primer is None else f"{key}-{_digest(primer.tolist())[:8]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock(path.with_suffix(".lock")):
            if found := _load(path, backbone.device):
                return found
            calibration = calibrate(backbone, config, progress, primer)
            _save(path, calibration)
    except OSError as error:
        raise StorageError(
            f"Can't keep the calibration in {path.parent}: {error.strerror}. "
            "Set LOCAS_CACHE to a folder that you can write to."
        ) from error
    return calibration


def calibration_key(backbone: Backbone, config: DirectConfig) -> str:
    """A digest of all that a calibration depends on, apart from rounding."""
    prompt = Runner(backbone, config.batch_tokens).prompt("?").ids[-8:]
    return _digest(
        [_VERSION, backbone.fingerprint, prompt, config.calibration, *map(read_file, FILES)]
    )


@torch.no_grad()
def calibrate(
    backbone: Backbone,
    config: DirectConfig,
    progress: ProgressCallback,
    primer: Tensor | None = None,
) -> Calibration:
    runner, corpus = (
        Runner(backbone, config.batch_tokens),
        Corpus(backbone.tokens, config.calibration),
    )
    advance = _percentages(progress)
    advance(0)
    with backbone.use_adapter(None):
        addressing = fit_addressing(runner, corpus, config, advance, primer)
        circuit, statistics = fit_recitation(runner, corpus, config, addressing, advance)
    scores = _self_check(Writer(runner, circuit, statistics, config), corpus)
    progress(StudyProgress("calibrating", 100, 100))
    return Calibration(circuit, statistics, *scores)


def _self_check(writer: Writer, corpus: Corpus) -> tuple[float, float]:
    """Write passages that nothing was fitted on, and use their slots as a memory would."""
    runner, backbone = writer.runner, writer.runner.backbone
    rows = [row for passage in corpus.passages[-_CHECKED_PASSAGES:] for row in passage]
    rows = [row for row in rows if len(runner.reply(row[0])) <= corpus.config.max_reply_tokens]
    slots = DirectSlots(writer.circuit, writer.write([Entry(row[0], [row[2]]) for row in rows]))
    adapter = partial(slots.output, act=ACTIVATIONS[backbone.activation])
    replies = [runner.reply(row[0])[:-1] for row in rows]
    general = [runner.prompt(prompt).ids for prompt in corpus.prompts[-_CHECKED_PROMPTS:]]
    with backbone.use_adapter(None):
        answers = continue_all(backbone, general, _CHECKED_TOKENS)
    with backbone.use_adapter(adapter):
        said = continue_all(
            backbone, [runner.prompt(r[1]).ids for r in rows], max(map(len, replies))
        )
    divergences = []
    for prompt, answer in zip(general, answers, strict=True):
        ids, states = torch.tensor(prompt + answer, device=backbone.device), []
        for each in (adapter, None):
            with backbone.use_adapter(each):
                states.append(backbone.run(ids, backbone.new_cache())[len(prompt) - 1 :])
        divergences.append(backbone.head.divergences(*states).mean())
    right = sum(own[: len(reply)] == reply for own, reply in zip(said, replies, strict=True))
    # The median, since a general prompt may happen to match a statement.
    return right / len(rows), float(torch.stack(divergences).median())


def _percentages(progress: ProgressCallback) -> Callable[[float], None]:
    done = 0.0

    def advance(share: float) -> None:
        nonlocal done
        done += share
        progress(StudyProgress("calibrating", min(99, int(100 * done)), 100))

    return advance


def _digest(inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]


def _cache_path(name: str) -> Path:
    import platformdirs  # here, so that `make device` runs without it

    folder = os.environ.get("LOCAS_CACHE") or platformdirs.user_cache_dir("locas", False)
    return Path(folder) / f"calibration-{name}.safetensors"


def _save(path: Path, calibration: Calibration) -> None:
    tensors = {"scores": torch.tensor([calibration.recited, calibration.drift])}
    tensors |= calibration.circuit.tensors("circuit.") | calibration.statistics.tensors(
        "statistics."
    )
    write_whole(path, file.with_checksum(tensors, {}))


def _load(path: Path, device: torch.device) -> Calibration | None:
    """The cached calibration. None if it is missing or damaged, so that it is made again."""
    try:
        if not file.checksum_holds(content := path.read_bytes()):
            return None
        tensors = safetensors.torch.load(content)
    except (FileNotFoundError, SafetensorError):
        return None
    circuit = Circuit.from_tensors(tensors, "circuit.").to(device)
    statistics = Statistics.from_tensors(tensors, "statistics.").to(device)
    return Calibration(circuit, statistics, *tensors["scores"].tolist())

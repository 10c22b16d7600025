"""What the device's tests and benchmarks study: drills, and circuits for random weights."""

from dataclasses import fields, replace

import torch
from torch import Tensor

from locas.backbone.backbone import Backbone
from locas.memory.direct import Circuit
from locas.study.config import CalibrationConfig, DirectConfig
from locas.study.direct.corpus import Corpus, read_file
from locas.study.direct.entries import Entry
from locas.study.direct.fitting import HELD_OUT_PASSAGES, fit_addressing, fit_recitation
from locas.study.direct.states import Runner, user_turn
from locas.study.direct.writing import Statistics, Writer
from locas.text.records import Drill

_CODE_SIZE, _PRIMED_LAYERS, _UNRELATED = 8, 2, 64
_BRIEF_CHARS = 16  # of each text in a brief calibration, where a character is a token


def entries(count: int) -> list[Entry]:
    """The first statements of the calibration's text, each with its two questions."""
    rows = [line.split("\t") for line in read_file("passages.tsv").splitlines() if line]
    return [Entry(statement, questions) for statement, *questions in rows[:count]]


def drills(count: int) -> list[Drill]:
    return [
        Drill(user_turn(entry.questions[0]), entry.reply, entry.reply.split()[-1], id=number)
        for number, entry in enumerate(entries(count))
    ]


def random_writer(backbone: Backbone, config: DirectConfig) -> Writer:
    """Direct study's writer, with seeded random vectors in place of a calibration.

    It does all of the arithmetic of writing, but its slots recite nothing.
    """
    generator, hidden = torch.Generator().manual_seed(0), backbone.hidden_size

    def vectors(*shape: int) -> Tensor:
        return torch.randn(*shape, hidden, generator=generator).div_(hidden**0.5)

    circuit = replace(
        Circuit(*(vectors() for _ in fields(Circuit))),
        probe_detectors=vectors(_PRIMED_LAYERS),
        probe_biases=vectors(_PRIMED_LAYERS),
        primer=vectors(_PRIMED_LAYERS),
        code_writer=vectors(_CODE_SIZE),
        code_reader=vectors(_CODE_SIZE),
        threshold=torch.tensor([config.threshold, config.threshold_slope]),
        push_norm=torch.tensor(1.0),
        last_layer=torch.tensor(backbone.depth - 1),
    )
    identity, device = torch.eye(hidden), backbone.device
    statistics = Statistics(identity, vectors(_UNRELATED), identity, identity)
    runner = Runner(backbone, config.batch_tokens)
    return Writer(runner, circuit.to(device), statistics.to(device), config)


@torch.no_grad()
def brief_calibration(backbone: Backbone) -> Circuit:
    """Each stage of fitting a circuit, with a few steps on a few short texts."""
    settings = CalibrationConfig(
        primer_steps=4,
        pointer_steps=4,
        code_size=_CODE_SIZE,
        noise_statements=4,
        max_turns=0,
        max_reply_tokens=_BRIEF_CHARS,
    )
    config, corpus = DirectConfig(calibration=settings), Corpus(backbone.tokens, settings)
    corpus.passages = [
        [[text[:_BRIEF_CHARS] for text in row] for row in passage[:2]]
        for passage in corpus.passages[: HELD_OUT_PASSAGES + 6]
    ]
    corpus.prompts = [prompt[:_BRIEF_CHARS] for prompt in corpus.prompts[:32]]
    corpus.documents = [document[: 4 * _BRIEF_CHARS] for document in corpus.documents[:4]]
    runner = Runner(backbone, config.batch_tokens)
    addressing = fit_addressing(runner, corpus, config, lambda _: None)
    return fit_recitation(runner, corpus, config, addressing, lambda _: None)[0]

"""Directly written slots, which recite a statement when a question asks about it.

Each is an ordinary gated FFN slot. docs/method.md explains them.

1. Two *primer* slots in each of the first layers add a fixed vector at the *probe*, a token of the
   chat template that follows the question. The probe's state then embeds the question's words.
2. In the next layer, a statement's *address* slot fires at the probe if that embedding matches its
   key. It writes a *pointer*: a large vector with the statement's code, which only the last layer
   attends to. In a later turn that matches nothing, one *release* slot overrides the old pointer.
3. In the last layer, a statement has a *token* slot for each of its distinct tokens. Its gate opens
   on the statement's code, its key reads whether that token comes next, and its value promotes it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import log
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from locas.errors import LocasError

# These constants are part of the file format. A gate is multiplied by its sharpness, and its key
# divided by it, which makes any of the smooth activations act as a ReLU.
PRIMER_SHARPNESS, ADDRESS_SHARPNESS, TOKEN_SHARPNESS = 30.0, 30.0, 100.0
CONTEXT_WEIGHT = 0.3  # of a token slot's key in its gate, where the code has a weight of 1
MIN_CODE = 0.2  # the strength of a code at which the right token's gate opens, after a pointer
RELEASE_DELAY = 2  # layers from the address slots to the release slot
PART_BITS = 8  # the low bits of an id, which number the parts of a long statement
_STEP_WIDTH = 0.4
_MIN_STATEMENTS = 10  # fewer have the threshold of this many
_MATCHED_SCORE = 5.0  # above the threshold, for a statement that has been matched beforehand
_MAX_READOUT = 2.0  # a bound on a token slot's key, by which closed gates are skipped
FLOAT16_NORM = 5e4  # the longest output that a float16 backbone is given


class Rows(NamedTuple):
    """Slots as three matrices of shape (slots, hidden), which add V^T (act(G a) * (K a))."""

    gates: Tensor
    keys: Tensor
    values: Tensor


@dataclass(frozen=True, eq=False)
class Tensors:
    """A base for dataclasses whose fields are all tensors."""

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        return {prefix + field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], prefix: str) -> Self:
        return cls(**{field.name: tensors[prefix + field.name] for field in fields(cls)})

    def to(self, device: torch.device | str) -> Self:
        return replace(self, **{name: t.to(device) for name, t in self.tensors().items()})


@dataclass(frozen=True, eq=False)
class Circuit(Tensors):
    """The vectors that all statements share, which depend on the backbone alone."""

    probe_detectors: Tensor  # about 1 at the probe, and negative elsewhere: (primed layers, hidden)
    probe_biases: Tensor  # 1 at the probe, whatever the question: (primed layers, hidden)
    primer: Tensor  # added at the probe: (primed layers, hidden)
    question_mean: Tensor  # the probe's mean state after a question: (hidden,)
    statement_mean: Tensor  # and after a statement: (hidden,)
    address_bias: Tensor  # 1 at the probe: (hidden,)
    address_switch: Tensor  # near 0 at the probe, and very negative elsewhere: (hidden,)
    threshold: Tensor  # for 100 statements, and its slope in their logarithm: (2,)
    pointer: Tensor  # without a code: (hidden,)
    release_detector: Tensor  # 1 at a probe that follows an earlier turn's pointer: (hidden,)
    release: Tensor  # (hidden,)
    code_writer: Tensor  # a code's part of a pointer: (code size, hidden)
    code_reader: Tensor  # recovers the code in the last layer: (code size, hidden)
    token_bias: Tensor  # in the last layer, 1 after a pointer and more elsewhere: (hidden,)
    push_norm: Tensor  # the typical length of a token slot's value: ()
    last_layer: Tensor  # ()

    @property
    def address_layer(self) -> int:
        return len(self.primer)

    def pointers_for(self, codes: Tensor) -> Tensor:
        """The pointers, (statements, hidden), for codes of signs."""
        return self.pointer + codes.float() @ self.code_writer

    def matches(self, other: "Circuit") -> bool:
        """Whether slots written for `other` work here, as for one calibration on two machines."""
        pairs = [(self.primer, other.primer), (self.code_writer, other.code_writer)]
        return all(
            a.shape == b.shape and cosine_similarity(a.flatten(), b.to(a).flatten(), dim=0) > 0.95
            for a, b in pairs
        )


@dataclass(frozen=True, eq=False)
class Statements(Tensors):
    """The slots of some statements, in compact form. Token slots are in their statements' order."""

    ids: Tensor  # a hash of each statement: (statements,)
    sourced: Tensor  # whether it comes from a source that the memory's store has: (statements,)
    addresses: Tensor  # float16: (statements, hidden)
    codes: Tensor  # int8 signs: (statements, code size)
    counts: Tensor  # token slots: (statements,)
    tokens: Tensor  # the token that each token slot promotes: (slots,)
    readouts: Tensor  # its key, in int8: (slots, hidden)
    readout_scales: Tensor  # (slots,)
    vocabulary: Tensor  # the distinct tokens, sorted: (distinct,)
    pushes: Tensor  # the direction that promotes each of those, in int8: (distinct, hidden)
    push_scales: Tensor  # which give every token about the same logit: (distinct,)

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, kept: Tensor) -> "Statements":
        """The statements where the mask `kept` is true. Nothing of the others remains."""
        slots = kept.repeat_interleave(self.counts)
        used = torch.isin(self.vocabulary, self.tokens[slots])
        masks = [kept] * 5 + [slots] * 3 + [used] * 3
        return Statements(
            *(t[mask] for t, mask in zip(self.tensors().values(), masks, strict=True))
        )

    @classmethod
    def join(cls, parts: Sequence["Statements"]) -> "Statements":
        """All the parts' statements. One that comes again replaces its earlier slots."""
        joined = cls(*map(torch.cat, zip(*(p.tensors().values() for p in parts), strict=True)))
        vocabulary, rows = _last_of_each(joined.vocabulary)
        kept = torch.zeros_like(joined.sourced).index_fill_(0, _last_of_each(joined.ids)[1], True)
        pushes, scales = joined.pushes[rows], joined.push_scales[rows]
        return replace(joined, vocabulary=vocabulary, pushes=pushes, push_scales=scales).select(
            kept
        )

    def check(self, circuit: Circuit) -> None:
        """Raise `ValueError` unless the tensors' shapes and indices agree."""
        hidden, slots = circuit.primer.shape[-1], int(self.counts.sum())
        n, size, distinct = len(self), len(circuit.code_writer), len(self.vocabulary)
        shapes = [(n,), (n,), (n, hidden), (n, size), (n,)]
        shapes += [
            (slots,),
            (slots, hidden),
            (slots,),
            (distinct,),
            (distinct, hidden),
            (distinct,),
        ]
        if [tuple(t.shape) for t in self.tensors().values()] != shapes or not torch.isin(
            self.tokens, self.vocabulary
        ).all():
            raise ValueError("its direct slots don't agree")


@dataclass(frozen=True, eq=False)
class DirectSlots:
    """A circuit and its statements. It is never changed in place."""

    circuit: Circuit
    statements: Statements

    @cached_property
    def layers(self) -> tuple[int, ...]:
        address = self.circuit.address_layer
        return (*range(address + 1), address + RELEASE_DELAY, int(self.circuit.last_layer))

    @cached_property
    def ids(self) -> set[int]:
        return set(self.statements.ids.tolist())

    def tensors(self) -> dict[str, Tensor]:
        return self.circuit.tensors("circuit.") | self.statements.tensors("statements.")

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "DirectSlots":
        """Raises `KeyError` or `ValueError` if the tensors are not those of direct slots."""
        circuit = Circuit.from_tensors(tensors, "circuit.")
        slots = cls(circuit, Statements.from_tensors(tensors, "statements."))
        slots.statements.check(circuit)
        return slots

    def to(self, device: torch.device | str) -> "DirectSlots":
        return DirectSlots(self.circuit.to(device), self.statements.to(device))

    def keeping(self, ids: Iterable[int]) -> "DirectSlots | None":
        """Only the statements with these ids, and those that have no source. None if none is."""
        own = self.statements
        kept = (
            torch.isin(own.ids >> PART_BITS << PART_BITS, own.ids.new_tensor(list(ids)))
            | ~own.sourced
        )
        if kept.all():
            return self
        return DirectSlots(self.circuit, own.select(kept)) if kept.any() else None

    def matched(self, probe: Tensor) -> "DirectSlots | None":
        """Slots that answer any question with the statement that best matches this probe's input
        to the address layer, of shape (hidden,). None if no statement matches it."""
        scores = self._address_rows.keys @ probe.float()
        if not scores.max() > 0:
            return None
        indices = torch.arange(len(scores), device=scores.device)
        best = self.statements.select(indices == scores.argmax())
        return DirectSlots(
            replace(self.circuit, threshold=scores.new_tensor([-_MATCHED_SCORE, 0])),
            replace(best, addresses=torch.zeros_like(best.addresses)),
        )

    def without_sources(self) -> "DirectSlots":
        """The same slots for a memory that lacks their sources, so that nothing retires them."""
        sourced = torch.zeros_like(self.statements.sourced)
        return DirectSlots(self.circuit, replace(self.statements, sourced=sourced))

    @classmethod
    def join(cls, parts: Sequence["DirectSlots"]) -> "DirectSlots":
        if not all(parts[0].circuit.matches(part.circuit) for part in parts):
            raise LocasError(
                "These memories were studied with different calibrations, so their slots can't be "
                "joined. Read the sources of one into the other, and study again."
            )
        first = parts[0].circuit
        return cls(first, Statements.join([p.statements.to(first.primer.device) for p in parts]))

    def rows(self, layer: int) -> Rows:
        """The slots of one of `layers`, as the matrices that an export folds in."""
        circuit = self.circuit
        if layer < circuit.address_layer:
            return _step(
                *(t[layer] for t in (circuit.probe_detectors, circuit.probe_biases, circuit.primer))
            )
        if layer == circuit.address_layer:
            return self._address_rows
        if layer == circuit.address_layer + RELEASE_DELAY:
            detector = circuit.release_detector[None]  # relu(detector . a)^2 * release
            return Rows(
                detector * PRIMER_SHARPNESS, detector, circuit.release[None] / PRIMER_SHARPNESS
            )
        keys, values = self._token_rows(torch.ones_like(self._owners, dtype=torch.bool))
        gates = (self._codes @ circuit.code_reader)[self._owners]
        gates += CONTEXT_WEIGHT * keys - (MIN_CODE + CONTEXT_WEIGHT) * circuit.token_bias
        return Rows(gates * TOKEN_SHARPNESS, keys, values / TOKEN_SHARPNESS)

    def output(self, layer: int, a: Tensor, act: Callable[[Tensor], Tensor]) -> Tensor | None:
        """What `rows(layer)` add for FFN inputs (tokens, hidden), or None if they add nothing."""
        if layer == self.layers[-1]:
            output = self._token_output(a.float(), act)
        elif layer in self.layers:
            rows, x = self.rows(layer), a.float()
            output = (act(x @ rows.gates.T) * (x @ rows.keys.T)) @ rows.values
        else:
            return None
        if output is not None and a.dtype == torch.float16:
            # A norm follows, so the direction of a large output is all that counts.
            output = output * (FLOAT16_NORM / output.norm(dim=1, keepdim=True)).clamp(max=1)
        return output

    def _token_output(self, a: Tensor, act: Callable[[Tensor], Tensor]) -> Tensor | None:
        """Evaluates only the slots whose gates can be open, so an idle memory costs little."""
        circuit = self.circuit
        strengths = a @ circuit.code_reader.T @ self._codes.T  # (tokens, statements)
        bias = (MIN_CODE + CONTEXT_WEIGHT) * (a @ circuit.token_bias)[:, None]
        candidates = strengths > bias - CONTEXT_WEIGHT * _MAX_READOUT
        if not candidates.any():
            return None
        slots, at = candidates.any(0)[self._owners], candidates.any(1)
        keys, values = self._token_rows(slots)
        readouts = a[at] @ keys.T
        gates = strengths[at][:, self._owners[slots]] + CONTEXT_WEIGHT * readouts
        activations = act(TOKEN_SHARPNESS * (gates - bias[at])) / TOKEN_SHARPNESS * readouts
        return torch.zeros_like(a).index_put((at,), activations @ values)

    def _token_rows(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        own = self.statements
        rows = torch.searchsorted(own.vocabulary, own.tokens[slots])
        keys = own.readouts[slots] * own.readout_scales[slots, None]
        return keys, own.pushes[rows] * (own.push_scales[rows, None] * self.circuit.push_norm)

    @cached_property
    def _address_rows(self) -> Rows:
        """relu(key . (a - mean) - threshold)^2 * pointer. The threshold rises with their number."""
        circuit, own = self.circuit, self.statements
        base, slope = circuit.threshold.tolist()
        threshold = base + slope * log(max(len(own), _MIN_STATEMENTS) / 100)
        keys = own.addresses.float()
        offsets = keys @ circuit.question_mean + threshold
        scores = keys - offsets[:, None] * circuit.address_bias + circuit.address_switch
        pointers = circuit.pointers_for(own.codes)
        return Rows(scores * ADDRESS_SHARPNESS, scores, pointers / ADDRESS_SHARPNESS)

    @cached_property
    def _codes(self) -> Tensor:
        return self.statements.codes / self.statements.codes.shape[1]

    @cached_property
    def _owners(self) -> Tensor:
        """Each token slot's statement."""
        return torch.repeat_interleave(self.statements.counts)


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Rows in int8, and each row's scale."""
    scales = rows.abs().amax(1).clamp_min(1e-12) / 127
    return (rows / scales[:, None]).round().to(torch.int8), scales


def _step(detector: Tensor, bias: Tensor, value: Tensor) -> Rows:
    """Two slots that add (relu(d) - relu(d - c * b)) * b / c * value, for d = detector . a,
    b = bias . a and c = `_STEP_WIDTH`. That is 0 where d is negative, and `value` where d > c."""
    gates = torch.stack([detector, detector - _STEP_WIDTH * bias]) * PRIMER_SHARPNESS
    values = torch.stack([value, -value]) / (PRIMER_SHARPNESS * _STEP_WIDTH)
    return Rows(gates, bias.expand(2, -1), values)


def _last_of_each(values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct values, sorted, and the last index at which each occurs."""
    distinct, inverse = values.unique(return_inverse=True)
    indices = torch.arange(len(values), device=values.device)
    return distinct, torch.zeros_like(distinct).scatter_reduce_(0, inverse, indices, "amax")

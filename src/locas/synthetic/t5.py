"""The default generator: Flan-T5 writes a question for each answer span."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.modeling_outputs import BaseModelOutput

from locas.backbone import cpu_matmul
from locas.backbone.devices import without_cudnn_attention
from locas.hub import load_or_download
from locas.synthetic.base import DEFAULT_STORED_NAME
from locas.synthetic.dialogue import Completer, DialogueGenerator
from locas.synthetic.statements import Statement, statements
from locas.synthetic.templates import Target
from locas.text.excerpts import Excerpt
from locas.text.words import contains, has_spaces, stems

T5_BYTES = 990_000_000  # the default model, in float32
_PROMPTS = (
    "Generate a question that has the following answer: {answer}\nfor the following text: {text}",
    'Write a question about the text whose answer is "{answer}".\nText: {text}',
)
_DECODER_BATCH, _ENCODER_BATCH = 128, 6  # prompts. An accelerator encodes a decoder's batch at once


class T5Generator(DialogueGenerator):
    """T5 is loaded when it is first needed. Templates serve for a script that it can't read."""

    name = DEFAULT_STORED_NAME
    _prepared: Mapping[str, str] = MappingProxyType({})  # each prompt's greedy question

    def can_read(self, text: str) -> bool:
        """Whether T5's vocabulary covers nearly all the letters of a text."""
        known = self._tokenizer.decode(self._tokenizer.encode(text), skip_special_tokens=True)
        needed = (1 - self._config.t5_unknown_share) * sum(map(str.isalpha, text))
        return sum(map(str.isalpha, known)) >= needed

    def prepare(self, requests: Sequence[tuple[Excerpt, float, float]]) -> None:
        """Decode several excerpts' greedy questions together, which makes fuller batches."""
        prompts: list[str] = []
        for excerpt, *efforts in requests:
            targets = self._all_targets(self._own_statements(statements(excerpt)), *efforts)
            if self._asks(excerpt, targets) and not _is_sampled(targets):
                prompts += map(_prompt, targets)
        prompts = sorted(set(prompts), key=lambda prompt: (len(prompt), prompt))
        self._prepared = dict(zip(prompts, self._generate(prompts, False), strict=True))

    def _asks(self, excerpt: Excerpt, targets: Sequence[Target]) -> bool:
        return bool(targets) and has_spaces(excerpt.text) and self.can_read(excerpt.text)

    def _model_questions(
        self, excerpt: Excerpt, found: Sequence[Statement], targets: Sequence[Target]
    ) -> Iterator[tuple[Statement, str, str]]:
        if not self._asks(excerpt, targets):
            return
        prompts, sampled = list(map(_prompt, targets)), _is_sampled(targets)
        if not sampled and all(prompt in self._prepared for prompt in prompts):
            questions = [self._prepared[prompt] for prompt in prompts]
        else:
            questions = self._generate(prompts, sampled)
        for (statement, span, _), question in zip(targets, questions, strict=True):
            if self._is_grounded(question, statement.context) and not contains(question, span):
                yield statement, span, question
            else:
                self.rejected += 1

    def _is_grounded(self, question: str, context: str) -> bool:
        asked = stems(question)
        shared = asked & stems(context)
        return bool(asked) and len(shared) >= self._config.grounded_share * len(asked)

    def _completer(self, excerpt: Excerpt) -> Completer | None:
        return self._complete if self.can_read(excerpt.text) else None

    def _complete(self, requests: Sequence[tuple[str, str, str]], sampled: bool) -> list[str]:
        prompts = [_PROMPTS[sampled].format(text=text, answer=span) for text, span, _ in requests]
        prefixes = [self._tokenizer.encode(s, add_special_tokens=False) for *_, s in requests]
        return self._generate(prompts, sampled, prefixes)

    @torch.no_grad()
    def _generate(
        self, prompts: list[str], sampled: bool, prefixes: Sequence[list[int]] = ()
    ) -> list[str]:
        if not prompts:
            return []
        config = self._config
        sampling = {
            "do_sample": True,
            "temperature": config.t5_temperature,
            "top_k": config.t5_top_k,
        }
        questions: list[str] = []
        with cpu_matmul.rerouted(cpu_matmul.linears(self._model)), without_cudnn_attention():
            for start in range(0, len(prompts), _DECODER_BATCH):
                states, mask = self._encode(prompts[start : start + _DECODER_BATCH])
                ids = self._model.generate(
                    encoder_outputs=BaseModelOutput(states),
                    attention_mask=mask,
                    logits_processor=[
                        partial(_force_prefixes, prefixes[start : start + _DECODER_BATCH])
                    ],
                    max_new_tokens=config.t5_tokens,
                    **(sampling if sampled else {}),
                )
                questions += self._tokenizer.batch_decode(ids, skip_special_tokens=True)
        return questions

    def _encode(self, prompts: list[str]) -> tuple[Any, Tensor]:
        """Encoder states and their mask. Prompts are bucketed by length, to save padding."""
        batch = self._tokenizer(prompts, padding=True, truncation=True, return_tensors="pt")
        ids, mask = (t.to(self._model.device) for t in (batch.input_ids, batch.attention_mask))
        states = ids.new_zeros((*ids.shape, self._model.config.d_model), dtype=self._model.dtype)
        for rows in mask.sum(1).argsort().split(_ENCODER_BATCH if ids.is_cpu else len(ids)):
            own = rows, slice(int(mask[rows].sum(1).max()))
            states[own] = self._model.encoder(ids[own], mask[own]).last_hidden_state
        return states, mask

    @cached_property
    def _tokenizer(self) -> Any:
        name = self._config.t5_model
        return load_or_download(
            name, lambda local: AutoTokenizer.from_pretrained(name, local_files_only=local)
        )

    @cached_property
    def _model(self) -> Any:
        def load(local: bool) -> Any:
            options: dict[str, Any] = {
                "dtype": torch.float32,  # any other is every thread's default while T5 loads
                "local_files_only": local,
                "use_safetensors": True,
                "attn_implementation": "eager",  # which is faster for one query at a time
                "dense_act_fn": "gelu_pytorch_tanh",  # Flan-T5's own function, in one kernel
            }
            return AutoModelForSeq2SeqLM.from_pretrained(self._config.t5_model, **options)

        # T5 overflows in float16.
        dtype = torch.bfloat16 if self._backbone.dtype == torch.bfloat16 else torch.float32
        return load_or_download(self._config.t5_model, load).to(self._backbone.device, dtype)


def _prompt(target: Target) -> str:
    template = _PROMPTS[target.attempt % len(_PROMPTS)]
    return template.format(text=target.statement.context, answer=target.span)


def _is_sampled(targets: Sequence[Target]) -> bool:
    """Sampled questions are often nonsense, so T5 samples only once every prompt has been used."""
    return any(target.attempt >= len(_PROMPTS) for target in targets)


def _force_prefixes(prefixes: Sequence[list[int]], ids: Tensor, scores: Tensor) -> Tensor:
    """A logits processor that forces each row to begin with its prefix."""
    written = ids.shape[1] - 1
    for row, start in enumerate(prefixes):
        if written < len(start):
            scores[row] = -torch.inf
            scores[row, start[written]] = 0
    return scores

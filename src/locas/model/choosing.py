"""Scores for choosing among several memories for a question."""

from collections.abc import Sequence

import torch

from locas.backbone.backbone import Backbone
from locas.generate.batches import continue_all
from locas.generate.prompts import messages_of, prompt_for
from locas.memory.slots import Memory
from locas.retrieval.base import Retriever

_CONFIDENCE_TOKENS = 16
_UNRELATED = 0.04  # the score of a hit that has nothing to do with the question


def best_matches(question: str, retrievers: Sequence[Retriever]) -> list[int]:
    """The indices of the retrievers whose best hit scores highest. The list is empty if none has
    a hit that bears on the question."""
    scores = [max((h.score for h in each.search(question, 1)), default=0) for each in retrievers]
    return [number for number, score in enumerate(scores) if score == max(scores) > _UNRELATED]


@torch.no_grad()
def confidence(backbone: Backbone, memory: Memory, question: str) -> float:
    """The mean log-probability of the first tokens of the memory's closed-book answer."""
    prompt = prompt_for(backbone.tokens, messages_of(question))[-backbone.context_length // 2 :]
    with backbone.use_adapter(memory):
        (reply,) = continue_all(backbone, [prompt], _CONFIDENCE_TOKENS)
        if not reply:
            return -torch.inf
        ids = torch.tensor(prompt + reply, device=backbone.device)
        states = backbone.run(ids[:-1], backbone.new_cache(backbone.context_length))[-len(reply) :]
    return -float(backbone.head.losses(states, ids[-len(reply) :]).mean())

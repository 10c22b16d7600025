"""Several backbones on one set of weights, for as many threads."""

import copy

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from locas.backbone.backbone import Backbone
from locas.backbone.fingerprint import fingerprint, remember_fingerprint


def shared_backbones(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int
) -> list[Backbone]:
    """Each has its own modules, and so its own hooks and adapter. No tensor is copied."""
    model.requires_grad_(False)  # or a pass would switch this on the others' weights too
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    copies = [copy.deepcopy(model, dict(shared)) for _ in range(count - 1)]
    for each in copies:
        remember_fingerprint(each, fingerprint(model))
    return [Backbone(each, tokenizer) for each in (model, *copies)]

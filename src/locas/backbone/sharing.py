"""Several backbones on one set of weights, for as many threads."""

import copy

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from locas.backbone.backbone import Backbone
from locas.backbone.fingerprint import fingerprint, remember_fingerprint
from locas.backbone.w8a8.decoder import Decoder


def shared_backbones(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, count: int, w8a8: bool = False
) -> list[Backbone]:
    """Each has its own modules, and so its own hooks and adapter. No tensor is copied."""
    model.requires_grad_(False)  # or a pass would switch this on the others' weights too
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    copies = [copy.deepcopy(model, dict(shared)) for _ in range(count - 1)]
    for each in copies:
        remember_fingerprint(each, fingerprint(model))
    first, others = Backbone(model, tokenizer, w8a8), [Backbone(c, tokenizer) for c in copies]
    for other in others:
        other.w8a8 = first.w8a8 and Decoder(other.model, first.w8a8.weights)
    return [first, *others]

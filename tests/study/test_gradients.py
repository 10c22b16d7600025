import pytest
import tiny
import torch
from torch.nn.functional import cross_entropy, kl_div

import locas
from locas.study.config import GradientConfig
from locas.study.gradient.regulariser import reference_set
from locas.study.gradient.resize import grow
from locas.study.gradient.sampler import BatchSampler
from locas.study.gradient.trainer import Trainer
from locas.text.records import Drill

CONFIG = GradientConfig(block_slots=16, chat_tokens=8, prose_tokens=8)
DRILLS = [
    Drill([{"role": "user", "content": "Who keeps the light?"}], "Ysolde keeps it.", "Ysolde"),
    Drill([{"role": "user", "content": "How many steps?"}], "There are 142.", "142"),
]


def loss_terms(model, batch, reference, penalty_inputs):
    """The three terms in `GradientStudy`'s docstring, from stock transformers' forward pass."""

    def log_probs(ids, last):
        return model.hf_model(torch.tensor([ids])).logits[0, -last:].log_softmax(1)

    replies = kl = penalty = 0
    for each in batch.examples:
        predicted = log_probs(each.prompt + each.reply[:-1], len(each.reply))
        replies += cross_entropy(predicted, torch.tensor(each.reply), reduction="sum")
    for sample in (*batch.chats, *batch.prose):
        with model._backbone.use_adapter(None):
            bare = log_probs(sample.ids, len(sample.states)).detach()
        kl += kl_div(log_probs(sample.ids, len(bare)), bare, reduction="sum", log_target=True)
    slots = model.memory.slice_slots(model.memory.width - model.memory.studied, model.memory.width)
    for layer, a, r in zip(reference.layers, penalty_inputs, reference.residual_norms, strict=True):
        penalty += slots(layer, a).square().sum(1).mean() / r**2
    return replies, CONFIG.kl_weight * kl, CONFIG.activation_penalty * penalty


@pytest.mark.parametrize("variant", ["llama", "gemma2", "gpt2"])
def test_a_steps_gradients_are_autograds_of_the_documented_loss(variant, monkeypatch):
    model = locas.attach(tiny.model(variant), tiny.tokenizer())
    model.read(tiny.SEQUEL[:200])
    backbone, memory = model._backbone, model.memory
    grow(backbone, memory, torch.tensor(model.tokenizer.encode(tiny.STORY[:200])), 1, CONFIG)
    reference = reference_set(backbone, config=CONFIG)
    trained = slice(None), slice(-len(reference.layers), None), slice(-memory.studied, None)
    weights = memory.stacked()
    values = weights[trained][-1]  # which start at zero, where gates and keys have no gradient
    values.normal_(generator=torch.Generator().manual_seed(0))
    values *= 0.1 * (reference.residual_norms / memory.scales[trained[1]])[:, None, None]
    memory.unstack(weights)

    _, batch = next(BatchSampler(backbone, DRILLS, 0, CONFIG).batches(reference))
    trainer, seen = Trainer(backbone, memory, reference, 0, CONFIG), []
    direction = trainer._direction
    monkeypatch.setattr(trainer, "_direction", lambda *args: seen.extend(args) or direction(*args))
    trainer.step(batch, lr_scale=0)
    data, penalty, _ = seen

    memory.unstack(weights.requires_grad_())
    of_replies, of_kl, of_penalty = (
        torch.autograd.grad(term, weights, retain_graph=True)[0][trained]
        for term in loss_terms(model, batch, reference, penalty.inputs)
    )
    assert of_kl.norm() > 1e-2 * of_replies.norm()  # so that a wrong KL term would be noticed
    for ours, theirs in ((data, of_replies + of_kl), (penalty, of_penalty)):
        for matrix, expected in zip(ours.weight_gradients(), theirs, strict=True):
            assert (matrix - expected).norm() < 1e-3 * expected.norm()

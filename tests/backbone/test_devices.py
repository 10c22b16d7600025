import pytest
import tiny
import torch
from torch.backends.cuda import cudnn_sdp_enabled

from locas.backbone.backbone import Backbone
from locas.backbone.devices import without_cudnn_attention
from locas.evals.baselines.hf_reference import stock_pass, tail_losses

PASSES = {
    "Locas": lambda backbone, ids: backbone.run(ids, backbone.new_cache()),
    "a stock pass": lambda backbone, ids: stock_pass(backbone.model, ids, 16),
    "Temp-LoRA": lambda backbone, ids: tail_losses(backbone.model, ids, 4),
}


@pytest.mark.parametrize("name", PASSES)
def test_cudnn_attention_is_excluded_during_a_pass_and_allowed_after_it(name):
    backbone, allowed = Backbone(tiny.model("llama"), tiny.tokenizer()), []
    backbone.ffns[0].layer.register_forward_hook(lambda *_: allowed.append(cudnn_sdp_enabled()))
    PASSES[name](backbone, torch.arange(8))
    assert allowed == [False]
    assert cudnn_sdp_enabled()


def test_passes_that_overlap_as_on_two_threads_leave_cudnn_attention_allowed():
    first, second = without_cudnn_attention(), without_cudnn_attention()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert cudnn_sdp_enabled()

"""Frozen projections stored as int8, in a quarter of float32's RAM. Products stay in float."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_GROUP = 32  # inputs that share a scale


class Int8Linear(nn.Module):
    def __init__(self, original: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        weight = original.weight.detach().float()
        groups = weight.unflatten(
            1, (-1, _GROUP if weight.shape[1] % _GROUP == 0 else weight.shape[1])
        )
        scales = (groups.abs().amax(2, keepdim=True) / 127).clamp_min(1e-12).to(dtype)
        self.steps = nn.Buffer((groups / scales).round_().clamp_(-127, 127).to(torch.int8))
        self.scales, self.bias = nn.Buffer(scales), original.bias

    @property
    def weight(self) -> Tensor:
        return self.steps.to(self.scales.dtype).mul_(self.scales).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        product: Tensor = _Product.apply(x, self)  # type: ignore[no-untyped-call]
        return product


class _Product(torch.autograd.Function):
    """Autograd would keep every unpacked matrix until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, module: Int8Linear) -> Tensor:
        ctx.module = module
        return linear(x, module.weight, module.bias)

    @staticmethod
    def backward(ctx: Any, *at_output: Tensor) -> tuple[Tensor, None]:
        return at_output[0] @ ctx.module.weight, None


def quantise(layers: nn.Module, dtype: torch.dtype) -> None:
    """Each `nn.Linear` in them, one at a time."""
    for parent in [module for module in layers.modules() if not isinstance(module, nn.Linear)]:
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, Int8Linear(child, dtype))


def is_quantised(model: nn.Module) -> bool:
    return any(isinstance(module, Int8Linear) for module in model.modules())

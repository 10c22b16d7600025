"""Forward passes that end after the last layer that is needed."""

from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from locas.backbone.backbone import Adapter, Backbone


class _EarlyExit(Exception):
    pass


def ffn_inputs(
    backbone: Backbone, run: Callable[[], object], adapter: Adapter, depth: int
) -> list[Tensor]:
    """The FFN inputs of the first `depth` layers during `run`, with `adapter` in those layers."""
    inputs: list[Tensor] = []

    def record(layer: int, a: Tensor) -> Tensor | None:
        inputs.append(a)
        if layer + 1 == depth:
            raise _EarlyExit
        return adapter(layer, a)

    with backbone.use_adapter(record), suppress(_EarlyExit):
        run()
    return inputs

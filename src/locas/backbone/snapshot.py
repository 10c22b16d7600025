"""Notices when a user has changed a model since Locas was given it."""

from torch import nn


class Snapshot:
    """Which modules, hooks and weights a model has. A write through `.data` goes unnoticed."""

    def __init__(self, model: nn.Module) -> None:
        self._modules, self._parameters = list(model.modules()), list(model.parameters())
        self._state = self._current()

    def matches(self) -> bool:
        return self._current() == self._state

    def _current(self) -> list[object]:
        state: list[object] = [
            (weight.data_ptr(), weight.is_inference() or weight._version)
            for weight in self._parameters
        ]
        for module in self._modules:
            parts = (*module._modules.values(), *module._parameters.values())
            hooks = (*module._forward_hooks, *module._forward_pre_hooks)
            state.append((hooks, id(vars(module).get("forward")), *map(id, parts)))
        return state

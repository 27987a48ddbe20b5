"""Keeps as they were the user's own modules and parameters that a step reaches.

Its copies cannot stand in for those that `loss` holds, or that a forward finds in a global.
"""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook


class Bystanders(contextlib.ExitStack):
    """Restores what it has found, on exit."""

    def __init__(self) -> None:
        super().__init__()
        self.is_looking = False
        self._known: dict[int, object] = {}

    @contextlib.contextmanager
    def looking(self, copy: nn.Module) -> Iterator[None]:
        """Around one step of `copy`. A global hook would stop the routes from fusing."""
        self._known |= {id(own): own for own in (*copy.modules(), *copy.parameters())}
        self.is_looking = True
        try:
            with register_module_forward_pre_hook(lambda module, _: self.note(module)):
                yield
        finally:
            self.is_looking = False

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._known
        self._known[id(value)] = value
        return is_new

    def note(self, model: nn.Module) -> None:
        for module in filter(self._is_new, model.modules()):
            self.callback(_restore_attributes, module, dict(vars(module)))
            for name, buffer in module.named_buffers(recurse=False):
                self.callback(_restore_buffer, module, name, buffer, buffer.detach().clone())
            for parameter in module.parameters(recurse=False):
                self._note_leaf(parameter)

    def note_leaves_of(self, loss: Tensor) -> None:
        to_do, seen = [loss.grad_fn], set[object]()
        for node in to_do:
            if node is not None and node not in seen:
                seen.add(node)
                to_do += [earlier for earlier, _ in node.next_functions]
                if (leaf := getattr(node, "variable", None)) is not None:
                    self._note_leaf(leaf)

    def _note_leaf(self, leaf: Tensor) -> None:
        if self._is_new(leaf):
            self.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None


def _restore_attributes(module: nn.Module, before: dict[str, object]) -> None:
    vars(module).clear()
    vars(module).update(before)


def _restore_buffer(module: nn.Module, name: str, buffer: Tensor, before: Tensor) -> None:
    if buffer.shape == before.shape:
        buffer.data.copy_(before)
    else:
        buffer.data = before
    setattr(module, name, buffer)

"""Refusing and undoing what a call changes in Python, which a program could not repeat."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_lazy._torch.modes import no_overrides
from torch_lazy.trace.source_lines import user_line
from torch_lazy.trace.storage.buffer import Buffer, buffer_of, is_lazy, live_buffers


class Refused(RuntimeError):
    def __init__(self, line: str, why: str) -> None:
        super().__init__(f"this call cannot be exported: at {line}, {why}")


class PythonState:
    """As it was before the call. Nothing leads from a function to all it uses: search the heap."""

    def __init__(self) -> None:
        self.modules: dict[nn.Module, None] = {}
        """Those that are called, outermost first."""
        self.optimizers: dict[Optimizer, str] = {}
        """Those that take a step, each with its line."""
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._attributes: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]] = []
        self._copies: dict[Optimizer, list[tuple[dict[Any, Any], dict[Any, Any]]]] = {}
        tensors = []
        with no_overrides():
            for each in gc.get_objects():
                kind = type(each)  # `isinstance` would wake proxies and lazy modules.
                if kind in (Tensor, nn.Parameter) and is_lazy(each):
                    tensors.append(each)
                elif issubclass(kind, nn.Module) and "_buffers" in vars(each):
                    tables = vars(each), vars(each)["_buffers"]
                    self._attributes += [(each, table, dict(table)) for table in tables]
                elif issubclass(kind, Optimizer) and "state" in vars(each):
                    tables = each.state, *each.state.values(), *each.param_groups
                    self._copies[each] = [(x, dict(x)) for x in tables if isinstance(x, dict)]
            self._gradients = [(x, x.grad) for x in tensors if x.is_leaf]
        self.buffers = {x for x in live_buffers() if x.data is not None}

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        line = user_line()
        try:
            with (
                register_module_forward_pre_hook(lambda x, _: self.modules.setdefault(x)),
                register_optimizer_step_pre_hook(self._before_step),
            ):
                yield
        finally:
            refusals = [*self._restore_optimizers(line), *self._restore_modules(line)]
            for tensor, grad in self._gradients:
                if tensor.grad is not grad:
                    tensor.grad = grad
        if refusals:
            raise refusals[0]

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.optimizers[optimizer] = line = user_line()
        if optimizer not in self._copies:
            why = "which is made within the call, or hidden by gc.freeze(); make it beforehand"
            raise Refused(line, f"it steps an optimizer {why}")
        for name, value in (x for state in optimizer.state.values() for x in state.items()):
            if value is not None and not is_lazy(value):
                raise Refused(
                    line,
                    f"{type(optimizer).__name__} keeps its {name!r} in Python or on the CPU, where "
                    f"it would be frozen; make the optimizer with capturable=True or fused=True",
                )

    def _restore_optimizers(self, line: str) -> Iterator[Refused]:
        for optimizer, copies in self._copies.items():
            where, name = self.optimizers.get(optimizer, line), type(optimizer).__name__
            for table, before in copies:
                keys = [x for x in {**before, **table} if table.get(x) is not before.get(x)]
                keys = [x for x in keys if table.get(x, {}) != {} or x in before]
                table.clear()
                table.update(before)
                if keys and table is optimizer.state:
                    advice = "with capturable=True if it counts steps, take one real step first"
                    yield Refused(where, f"{name} makes its state, which would be frozen; {advice}")
                elif keys:
                    advice = "step a schedule outside the call, on a rate that is a lazy tensor"
                    yield Refused(where, f"{name}'s {keys[0]!r} is replaced in Python; {advice}")

    def _restore_modules(self, line: str) -> Iterator[Refused]:
        for module, table, before in self._attributes:
            for name, value in list(table.items()):
                if value is not before.get(name) and is_lazy(value):
                    table.pop(name)
                    table.update({name: before[name]} if name in before else {})
                    # Not if it was made from nothing, as a cache or weight_norm's weight is.
                    if table is not vars(module) and is_lazy(before.get(name)):
                        what = f"{type(module).__name__}.{name} is replaced by a new tensor"
                        yield Refused(line, f"{what}; update it in place, as with copy_()")

    def names(self) -> dict[Buffer, tuple[str, Tensor]]:
        """As in the modules' `state_dict`s. A tensor that has several keeps its first."""
        found: dict[Buffer, tuple[str, Tensor]] = {}
        inner = {x for module in self.modules for x in module.modules() if x is not module}
        roots = [x for x in self.modules if x not in inner and [*x.parameters(), *x.buffers()]]
        for number, root in enumerate(roots):
            prefix = f"module{number}" * (len(roots) > 1)
            for name, tensor in (*root.named_parameters(prefix), *root.named_buffers(prefix)):
                if buffer := _buffer_if_any(tensor):
                    found.setdefault(buffer, (name, tensor))
        for number, optimizer in enumerate(self.optimizers):
            parameters = (x for group in optimizer.param_groups for x in group["params"])
            for index, parameter in enumerate(parameters):
                for key, tensor in optimizer.state.get(parameter, {}).items():
                    if buffer := _buffer_if_any(tensor):
                        found.setdefault(buffer, (f"optimizer{number}.{index}.{key}", tensor))
        return found


def _buffer_if_any(tensor: Any) -> Buffer | None:
    with contextlib.suppress(RuntimeError):  # A wrapper of `torch.func` has no storage.
        return buffer_of(tensor) if is_lazy(tensor) else None
    return None

"""Refusing and undoing what a call changes in Python, which a program could not repeat."""

import contextlib
import gc
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_lazy._torch.modes import no_overrides
from torch_lazy.trace.capture import Capture
from torch_lazy.trace.source_lines import user_line
from torch_lazy.trace.storage.buffer import Buffer, buffer_of, is_lazy, live_buffers
from torch_lazy.trace.storage.layout import Layout

_Copy = tuple[dict[Any, Any], dict[Any, Any]]
"""A dictionary, and what it held before the call."""
_IN_PLACE = "update it in place, as with copy_()"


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
        self.capture: Capture | None = None
        self._attributes: dict[nn.Module, list[_Copy]] = {}
        self._copies: dict[Optimizer, list[_Copy]] = {}
        self._schedules: list[tuple[LRScheduler, dict[str, Any]]] = []
        tensors, dictionaries = [], []
        with no_overrides():
            for each in gc.get_objects():
                kind = type(each)  # `isinstance` would wake proxies and lazy modules.
                if kind in (dict, OrderedDict, defaultdict):
                    dictionaries.append(each)
                elif kind in (Tensor, nn.Parameter) and is_lazy(each):
                    tensors.append(each)
                elif issubclass(kind, nn.Module) and "_buffers" in vars(each):
                    tables: Any = vars(each), vars(each)["_buffers"]
                    self._attributes[each] = [(table, dict(table)) for table in tables]
                elif issubclass(kind, Optimizer) and "state" in vars(each):
                    tables = each.state, *each.state.values(), *each.param_groups
                    self._copies[each] = [(x, dict(x)) for x in tables if isinstance(x, dict)]
                elif issubclass(kind, LRScheduler):
                    self._schedules.append((each, dict(vars(each))))
            self._gradients = [(x, x.grad) for x in tensors if x.is_leaf]
            self._aliases = [(x, x.data) for x in tensors if _buffer_if_any(x)]
        ids = set(map(id, tensors))
        holders = (x for x in dictionaries if not ids.isdisjoint(map(id, x.values())))
        self._dictionaries = [(x, dict(x)) for x in holders]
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
            refusals = [
                *self._restore_tensors(line),
                *self._restore_optimizers(line),
                *self._restore_schedules(line),
                *self._restore_modules(line),
                *self._restore_dictionaries(line),
            ]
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
                _restore(table, before)
                if keys and table is optimizer.state:
                    advice = "with capturable=True if it counts steps, take one real step first"
                    yield Refused(where, f"{name} makes its state, which would be frozen; {advice}")
                elif keys:
                    advice = "step a schedule outside the call, on a rate that is a lazy tensor"
                    yield Refused(where, f"{name}'s {keys[0]!r} is replaced in Python; {advice}")

    def _restore_tensors(self, line: str) -> Iterator[Refused]:
        for tensor, alias in self._aliases:
            if _place_of(tensor) != _place_of(alias):
                tensor.data = alias
                what = "a tensor is given other memory or another shape, as by assigning to .data"
                yield Refused(line, f"{what}; {_IN_PLACE}")

    def _restore_schedules(self, line: str) -> Iterator[Refused]:
        for schedule, before in self._schedules:
            if vars(schedule).get("last_epoch") != before.get("last_epoch"):
                _restore(vars(schedule), before)
                what = f"{type(schedule).__name__} counts its steps in Python"
                yield Refused(line, f"{what}; step it outside the call")

    def _restore_modules(self, line: str) -> Iterator[Refused]:
        """Wholly, since a cache may have its length beside it."""
        for module, copies in self._attributes.items():
            attributes, buffers = (_replaced(*copy) for copy in copies)
            for copy in copies if attributes or buffers else ():
                _restore(*copy)
            for name, old in attributes + buffers:
                if self._was_read(old) or (is_lazy(old) and name in dict(buffers)):
                    what = f"{type(module).__name__}.{name} is replaced by a new tensor"
                    yield Refused(line, f"{what}; {_IN_PLACE}")

    def _restore_dictionaries(self, line: str) -> Iterator[Refused]:
        for table, before in self._dictionaries:
            for key, old in _replaced(table, before):
                if self._was_read(old):
                    table[key] = old
                    yield Refused(line, f"{key!r} is replaced by a new tensor; {_IN_PLACE}")

    def _was_read(self, tensor: Any) -> bool:
        """So that it is state. Weight_norm's weight is made anew without being read."""
        return self.capture is not None and _buffer_if_any(tensor) in self.capture.live.values()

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


def _replaced(table: dict[Any, Any], before: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """The keys that have a new lazy tensor, each with its old value."""
    return [(k, before.get(k)) for k, x in table.items() if x is not before.get(k) and is_lazy(x)]


def _restore(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    table.clear()
    table.update(before)


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    with no_overrides():
        return buffer_of(tensor), Layout.of(tensor), tensor.storage_offset()


def _buffer_if_any(tensor: Any) -> Buffer | None:
    with contextlib.suppress(RuntimeError):  # A wrapper of `torch.func` has no storage.
        return buffer_of(tensor) if is_lazy(tensor) else None
    return None

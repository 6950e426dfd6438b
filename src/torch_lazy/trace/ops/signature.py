"""An op with everything about one call of it that decides the results' layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy._torch import flags
from torch_lazy.memory import hardware
from torch_lazy.trace.ops import op_tables
from torch_lazy.trace.ops.operator import Kind, Operator
from torch_lazy.trace.storage.layout import Layout


@dataclass(frozen=True, slots=True)
class Number:
    """An operand that is a Python number."""

    kind: type
    as_tensor: torch.dtype | None
    """Set where it fills a tensor slot that `torch.ops` will not take a number for."""


class Signature:
    """Made once per distinct call, and hashed by identity: the graph's key is made of these."""

    __slots__ = (
        "__weakref__", "arguments", "can_fail", "counter", "default_dtype", "flags", "free_lists",
        "limits", "native_call", "only_updates_first", "operands", "operator", "ordinal", "parts",
        "places", "resized", "result", "results", "returns", "written",
    )  # fmt: skip

    def __init__(self, operator: Operator, arguments: Sequence[Any]) -> None:
        self.operator = operator
        self.counter = metrics.counter(f"lazy::{operator.family.rpartition('::')[2]}")
        self.default_dtype = torch.get_default_dtype()
        self.flags = flags.current
        self.arguments: list[Any] = []
        """The constants, with a gap for each operand."""
        self.places: list[tuple[int, int | slice]] = []
        """Each gap's position, and where its operand or list of operands is in `operands`."""
        self.operands: list[Any] = []
        """For each tensor or scalar slot: a Layout, a Number, or None if it is empty."""
        self.written: list[int] = []
        """The positions in `operands` that the op writes."""
        self.returns: Any = None
        """What the op returns: nested tuples of a new layout, an argument's position, or None."""
        self.results: tuple[Layout, ...] = ()
        """The new layouts in `returns`, in order."""
        self.result: Layout | None = None
        """Set in the common case, where the op writes nothing and returns one tensor."""
        self.only_updates_first = False
        """Set in the other common case: an in-place op that returns its first operand."""
        self.resized: dict[int, Layout] = {}
        """By argument position: the layout that an `out=` tensor must be given first."""
        self.can_fail = False
        self.limits: tuple[float, float] | None = None
        """Set where a scalar outside this range may be an error, though others were not."""
        self.free_lists: list[Any] = [None, None]
        """Where free shells for `result` were last found: outside inference mode, and in it."""
        self.ordinal = 0
        """Of the device that the call is on."""
        self.parts: tuple[str, tuple[int, ...]] | None = None
        """Its template and integers, once `templates` has been asked."""
        self.native_call: Any = None
        """How the native interpreter calls it, once that has looked."""
        self._describe(arguments)

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """For a compiler's process, which must not be sent the shells' lazy tensors."""
        slots = {name: getattr(self, name) for name in self.__slots__ if name != "__weakref__"}
        return None, slots | {"free_lists": [None, None], "native_call": None}

    def _describe(self, arguments: Sequence[Any]) -> None:
        operator = self.operator
        for parameter, argument in operator.operands(arguments):
            if parameter.written and argument is not None:
                self.written.append(len(self.operands))
            if isinstance(argument, torch.Tensor):
                self.operands.append(Layout.of(argument))
            elif argument is None:
                self.operands.append(None)
            else:
                as_tensor = operator.tensor_dtype_for(parameter, argument, arguments)
                self.operands.append(Number(type(argument), as_tensor))
        count = 0
        for position, parameter in enumerate(operator.parameters):
            argument = arguments[position]
            if parameter.kind is Kind.TENSOR_LIST:
                self.places.append((position, slice(count, count + len(argument))))
                count += len(argument)
                argument = None
            elif parameter.kind in (Kind.TENSOR, Kind.SCALAR):
                self.places.append((position, count))
                count += 1
                argument = None
            is_device = isinstance(argument, torch.device)
            self.arguments.append(hardware.device if is_device else argument)

    def bind(self, operands: list[Any]) -> list[Any]:
        """The op's arguments, given something to stand for each operand."""
        arguments = self.arguments.copy()
        for position, place in self.places:
            arguments[position] = operands[place]
        return arguments

    def set_returns(self, returns: Any, results: Sequence[Layout]) -> None:
        self.returns, self.results = returns, tuple(results)
        made = [*self.results, *(self.operands[i] for i in self.written)]
        self.can_fail = self._can_fail(made)
        if made and any(isinstance(each, Number) for each in self.operands):
            self.limits = self._limits(made[0].dtype)
        if isinstance(returns, Layout) and not self.written and self.limits is None:
            self.result = returns
        self.only_updates_first = returns == 0 and self.written == [0] and self.limits is None

    def within_limits(self, numbers: Sequence[Any]) -> bool:
        assert self.limits is not None
        low, high = self.limits
        for operand, number in zip(self.operands, numbers, strict=True):
            if operand.__class__ is Number:
                parts = (number.real, number.imag) if isinstance(number, complex) else (number,)
                for part in parts:
                    # A float dtype also holds the infinities and NaN.
                    if not low <= part <= high and (isinstance(high, int) or math.isfinite(part)):
                        return False
        return True

    def _limits(self, dtype: torch.dtype) -> tuple[float, float] | None:
        family = self.operator.family
        if family in op_tables.CONVERTS_SCALARS:
            return value_range(dtype)
        if dtype.is_floating_point or dtype.is_complex:
            return None
        if family == "pow":
            return 0, math.inf
        # A divisor may wrap round to zero.
        return value_range(dtype) if family in op_tables.INTEGER_DIVISIONS else None

    def _can_fail(self, made: Sequence[Layout]) -> bool:
        family = self.operator.family
        if self.operator.has_shape_function:
            return True
        if family in op_tables.INTEGER_DIVISIONS:
            return not any(each.dtype.is_floating_point or each.dtype.is_complex for each in made)
        if family == "masked_fill":
            value = self.operands[2]
            return isinstance(value, Layout) and may_overflow(value.dtype, made[0].dtype)
        checks_errors = self.operator.named(self.arguments).get("check_errors")
        return family in op_tables.CAN_FAIL or bool(checks_errors)


def value_range(dtype: torch.dtype) -> tuple[float, float] | None:
    """The least and greatest finite values, or None if every number converts to the dtype."""
    if dtype is torch.bool:
        return None
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return info.min, info.max


def may_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    given, held = value_range(source), value_range(target)
    if given is None or held is None:
        return False
    return given[0] < held[0] or given[1] > held[1] or (source.is_complex and not target.is_complex)

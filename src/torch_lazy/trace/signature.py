"""An op with everything about one call of it that decides the results' layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_lazy import metrics
from torch_lazy.trace import op_tables
from torch_lazy.trace.layout import HARDWARE, Layout
from torch_lazy.trace.operator import Kind, Operator


@dataclass(frozen=True, slots=True)
class Number:
    """An operand that is a Python number."""

    as_tensor: torch.dtype | None
    """Set where it fills a tensor slot that `torch.ops` will not take a number for."""


class Signature:
    """Made once per distinct call, and hashed by identity: the graph's key is made of these."""

    __slots__ = (
        "arguments", "can_fail", "counter", "default_dtype", "operands", "operator", "ordinal",
        "places", "resized", "result", "results", "returns", "written",
    )  # fmt: skip

    def __init__(self, operator: Operator, arguments: Sequence[Any]) -> None:
        self.operator = operator
        self.counter = metrics.counter(f"lazy::{operator.family.rpartition('::')[2]}")
        self.default_dtype = torch.get_default_dtype()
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
        self.resized: dict[int, Layout] = {}
        """By argument position: the layout that an `out=` tensor must be given first."""
        self.can_fail = False
        self.ordinal = 0
        """Of the device that the call is on."""
        self._describe(arguments)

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
                self.operands.append(
                    Number(operator.tensor_dtype_for(parameter, argument, arguments))
                )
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
            self.arguments.append(HARDWARE if isinstance(argument, torch.device) else argument)

    def bind(self, operands: list[Any]) -> list[Any]:
        """The op's arguments, given something to stand for each operand."""
        arguments = self.arguments.copy()
        for position, place in self.places:
            arguments[position] = operands[place]
        return arguments

    def set_returns(self, returns: Any, results: Sequence[Layout]) -> None:
        self.returns, self.results = returns, tuple(results)
        if isinstance(returns, Layout) and not self.written:
            self.result = returns
        self.can_fail = self._can_fail()

    def _can_fail(self) -> bool:
        family = self.operator.family
        if self.operator.has_shape_function:
            return True
        if family in op_tables.INTEGER_DIVISIONS:
            made = [*self.results, *(self.operands[i] for i in self.written)]
            return not any(each.dtype.is_floating_point or each.dtype.is_complex for each in made)
        return family in op_tables.CAN_FAIL or bool(
            self.operator.named(self.arguments).get("check_errors")
        )

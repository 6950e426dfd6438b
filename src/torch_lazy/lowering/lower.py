"""Running a program symbolically: each buffer holds a value, and each write replaces it."""

import functools
import types
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.graph.builder import Builder
from torch_lazy.graph.ir import Graph
from torch_lazy.graph.node import Value, needed_nodes, values_in
from torch_lazy.lowering import checks, corrections, restating, scalars, views
from torch_lazy.lowering.numbers import Numbers, Scalar
from torch_lazy.lowering.views import Contents
from torch_lazy.trace.ops import op_tables
from torch_lazy.trace.ops.operator import Kind, Operator
from torch_lazy.trace.ops.signature import Signature
from torch_lazy.trace.program import Instruction, Program
from torch_lazy.trace.storage.layout import HOST, Layout

# With `out=`, these accumulate in the dtype of that tensor.
_ACCUMULATING = frozenset({"cumprod", "cumsum", "mean", "nansum", "prod", "sum"})


@dataclass(frozen=True, slots=True)
class Lowered:
    """A graph, and how to call it for a tape."""

    graph: Graph
    input_slots: list[int]
    """The graph's first inputs."""
    vectors: list[tuple[torch.dtype, list[int]]]
    """Its other inputs: each a vector of the tape's numbers at these positions."""
    output_slots: list[int]
    """The graph's first outputs. Any others exist only so that an op that can fail is run."""
    guarded: list[int]
    """The positions of the numbers that the graph holds as constants."""
    has_flag: bool
    """Whether the last output says if all checks held. If not, donated inputs are unchanged."""
    borrowed: list[int]
    """The inputs, by position, that are donated because their buffers were dead."""
    left: frozenset[Value] = frozenset()
    """What the nodes make that stand for the instructions in `left`."""
    mistakes: tuple[str, ...] = ()
    """The backend's, for its author to hear of."""


def lower(
    program: Program,
    numbers: Sequence[Any],
    varying: Collection[int],
    outputs: Collection[int],
    dead_inputs: Collection[int],
    donate: bool,
    symbols: Sequence[int] = (),
    left: Collection[int] = (),
) -> Lowered:
    """The pure graph that computes the slots in `outputs`.

    `numbers` are one tape's, and `varying` the positions that have differed between tapes.
    `symbols` has an example of each symbol in the program's sizes.
    """
    lowering = _Lowering(Builder(symbols), program, numbers, varying)
    marked: set[Value] = set()
    for position, instruction in enumerate(program.instructions):
        first = len(lowering.b.nodes)
        lowering.run(instruction)
        if position in left:
            marked.update(values_in([node.results for node in lowering.b.nodes[first:]]))
    return replace(lowering.finish(sorted(outputs), dead_inputs, donate), left=frozenset(marked))


class _Lowering:
    def __init__(
        self, b: Builder, program: Program, numbers: Sequence[Any], varying: Collection[int]
    ) -> None:
        self.b = b
        self.layouts = layouts = program.layouts
        self.numbers = Numbers(b, numbers, varying)
        self.checks = checks.Checks(b)
        self.inputs = {s: b.value(layouts[s].dtype, layouts[s].shape) for s in program.inputs}
        self.contents = {
            slot: Contents(value, layouts[slot]) for slot, value in self.inputs.items()
        }
        self.may_raise: list[Value] = []
        """A result of each op that can fail in a way that no check foresees."""

    def run(self, instruction: Instruction) -> None:
        signature = instruction.signature
        operands: list[Any] = []
        offsets: dict[int, int | Value] = {}
        pairs = zip(signature.operands, instruction.slots, strict=True)
        for i, (operand, slot) in enumerate(pairs):
            position = instruction.first_number + i
            if slot is not None:
                # A view as long as its buffer has nowhere to move.
                fixed = operand.nbytes in (0, self.layouts[slot].nbytes)
                offsets[i] = 0 if fixed else self.numbers.offset(position)
                operands.append(views.read(self.b, self.contents[slot], operand, offsets[i]))
            elif operand is None:
                operands.append(None)
            else:
                scalar, dtype = self.numbers.scalar(position), operand.as_tensor
                operands.append(self.numbers.tensor(scalar, dtype) if dtype else scalar)
        call = functools.partial(self._call_functional, signature)
        if rule := corrections.RULES.get(signature.operator.family):
            made, written = rule(self.b, signature, operands, call)
        else:
            made, written = call(operands, signature.returns)
        for slot, value in zip(instruction.results, made, strict=True):
            layout = self.layouts[slot]
            self.contents[slot] = Contents(self.b.cast(value, layout.dtype), layout)
        for i, value in zip(signature.written, written, strict=True):
            slot, view = instruction.slots[i], signature.operands[i]
            value = self.b.reshape(self.b.cast(value, view.dtype), view.shape)
            self.contents[slot] = views.write(self.b, self.contents[slot], view, offsets[i], value)

    def _call_functional(
        self, signature: Signature, operands: list[Any], returns: Any
    ) -> tuple[list[Value], list[Value]]:
        """Call the op's pure form. Gives the new results, and the written operands' values."""
        operator, arguments = signature.operator, signature.bind(operands)
        if not operator.written:
            results = self._call(signature, operator, operator.named(arguments), returns)
            return list(values_in(results)), []

        functional = operator.functional
        assert functional is not None
        pairs = list(zip(operator.parameters, arguments, strict=True))
        named = functional.named(functional.flatten([x for p, x in pairs if not p.is_out], {}))
        out = next((x for p, x in pairs if p.is_out), None)
        is_factory = "pin_memory" in named
        if out is not None and (is_factory or operator.family in _ACCUMULATING):
            named["dtype"] = named["dtype"] or out.dtype
        results = self._call(signature, functional, named, None)

        targets = [*operator.returned, *(i for i in operator.written if i not in operator.returned)]
        paired = list(zip(targets, results if len(targets) > 1 else [results], strict=True))
        new = dict(paired)
        made = values_in([result for target, result in paired if target is None])
        written = values_in([new[i] for i in operator.written if arguments[i] is not None])
        return list(made), list(written)

    def _call(
        self, signature: Signature, operator: Operator, named: dict[str, Any], types: Any
    ) -> Any:
        family = operator.family
        if "device" in named:
            named["device"] = HOST
        if restate := restating.RULES.get(family):
            restate(signature, named)
        if types is None and operator.returned:
            examples = [x.example if isinstance(x, Scalar) else x for x in named.values()]
            types = self.b.result_types(operator.op, *_node_arguments(operator, examples))

        by_rule = family in scalars.RULES and any(
            isinstance(x, Scalar) and scalars.wants_input(self.numbers, family, name, x)
            for name, x in named.items()
        )
        if family == "pow" and not types.dtype.is_floating_point:
            # The number picks a complex kernel, and for integers it may be an error.
            by_rule = False
        if not by_rule:
            named = {
                k: self.numbers.constant(x) if isinstance(x, Scalar) else x
                for k, x in named.items()
            }
        elif signature.can_fail and isinstance(named["other"], Scalar):
            named["other"] = self.numbers.tensor(named["other"], types.dtype)

        unforeseen = signature.can_fail
        if signature.can_fail and family in checks.RULES:
            unforeseen = bool(checks.RULES[family](self.checks, named))
            by_rule |= (
                family in op_tables.INTEGER_DIVISIONS
                and isinstance(named["other"], Value)
                and (operator.parameters[1].kind is Kind.SCALAR)
            )
        if not operator.returned:
            return None
        if by_rule:
            call = scalars.Call(
                self.b, self.numbers, family, named, types.dtype, tuple(types.shape)
            )
            return self.b.cast(scalars.RULES[family](call), types.dtype)
        results = self.b.add(operator.op, *_node_arguments(operator, list(named.values())), types)
        if unforeseen:
            self.may_raise.append(next(values_in(results)))
        return results

    def finish(self, slots: list[int], dead_inputs: Collection[int], donate: bool) -> Lowered:
        b, ok = self.b, self.checks.ok
        outputs = [views.read(b, self.contents[slot], self.layouts[slot], 0) for slot in slots]
        # After an exception the tape is run again, so all its inputs must still be there.
        donate = donate and not self.may_raise
        donors: dict[int, Value] = {}
        if donate:
            donors = {i: self.inputs[slot] for i, slot in enumerate(slots) if slot in self.inputs}
        borrowed = {}
        if ok is not None:
            for i, old in donors.items():
                outputs[i] = b.call(aten.where.self, ok, outputs[i], old)
        elif donate:
            borrowed = self._reusable_inputs(slots, outputs, dead_inputs)
        donors |= borrowed
        outputs = self._distinct([*outputs, *self.may_raise, *([] if ok is None else [ok])])

        nodes = needed_nodes(b.nodes, outputs)
        needed = {*outputs, *donors.values(), *(x for node in nodes for x in node.operands)}
        tensors = {slot: value for slot, value in self.inputs.items() if value in needed}
        vectors = {v: positions for v, positions in self.numbers.vectors.items() if v in needed}
        place = {value: i for i, value in enumerate(tensors.values())}
        graph = Graph(
            inputs=(*tensors.values(), *vectors),
            nodes=tuple(nodes),
            outputs=tuple(outputs),
            input_strides=(
                *(self.layouts[slot].stride for slot in tensors),
                *[(1,)] * len(vectors),
            ),
            donations=types.MappingProxyType({i: place[value] for i, value in donors.items()}),
            symbols=b.symbols,
        )
        return Lowered(
            graph=graph,
            input_slots=list(tensors),
            vectors=[(vector.dtype, positions) for vector, positions in vectors.items()],
            output_slots=slots,
            guarded=sorted(self.numbers.guarded),
            has_flag=ok is not None,
            borrowed=[place[value] for value in borrowed.values()],
        )

    def _reusable_inputs(
        self, slots: list[int], outputs: list[Value], dead_inputs: Collection[int]
    ) -> dict[int, Value]:
        """Dead inputs, for new outputs that are pointwise in them, as in `w = w - step`."""
        free: dict[Value, Layout] = {
            self.inputs[slot]: self.layouts[slot] for slot in dead_inputs if slot not in slots
        }
        reused = {}
        for i, slot in enumerate(slots):
            node = self.b.producers.get(outputs[i])
            if slot not in self.inputs and node is not None and torch.Tag.pointwise in node.op.tags:
                donor = next((x for x in node.operands if free.get(x) is self.layouts[slot]), None)
                if donor is not None:
                    reused[i] = donor
                    del free[donor]
        return reused

    def _distinct(self, outputs: list[Value]) -> list[Value]:
        """Copy each output that PyTorch would return as an alias, or as part of a larger one."""
        taken = set(self.inputs.values())
        distinct = []
        for value in outputs:
            root, node = value, self.b.producers.get(value)
            while node is not None and node.op in (aten.reshape.default, aten.permute.default):
                root = node.args[0]
                node = self.b.producers.get(root)
            shared = root in taken or node is None or node.op.is_view
            distinct.append(self.b.clone(value) if shared else value)
            taken.add(root)
        return distinct


def _node_arguments(
    operator: Operator, arguments: list[Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    args, kwargs = operator.split(arguments)
    defaults = {each.name: each.default for each in operator.parameters}
    return args, {k: v for k, v in kwargs.items() if repr(v) != repr(defaults[k])}

"""From a program to the graphs that a backend compiles. All of it can be sent to a worker."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_lazy._torch.dispatch import Op
from torch_lazy.backends.base import Backend
from torch_lazy.graph import Device, Graph, Node
from torch_lazy.graph.node import values_in
from torch_lazy.graph.passes.partition import partition
from torch_lazy.graph.sizes import NotPolynomial
from torch_lazy.lowering import templates
from torch_lazy.lowering.fitting import Fit, Integers
from torch_lazy.lowering.lower import Lowered, lower
from torch_lazy.lowering.placement import Placement, placed
from torch_lazy.trace.program import Program


class Example(NamedTuple):
    """One member of a family."""

    integers: Integers
    numbers: Sequence[Any]


@dataclass(frozen=True, slots=True)
class Request:
    program: Program
    numbers: Sequence[Any]
    varying: frozenset[int]
    outputs: frozenset[int]
    dead_inputs: frozenset[int]
    devices: tuple[Device, tuple[Device, ...]]
    """The graph's `device` and `devices`."""
    examples: Sequence[Example] = ()
    """If there are any, the sizes are to be symbolic. The last one is `program`."""
    interpreted: float | None = None
    """How fast the interpreter is, for a `SpeedCheck`."""
    left: frozenset[int] = frozenset()
    """The positions of the instructions that the backend has failed on, and PyTorch is to run."""
    placement: Placement | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    lowered: Lowered
    parts: list[tuple[Graph, bool]]
    """The stages, each with whether the backend supports it."""
    constants: dict[int, Any]
    """By position, the tape's numbers that the graph has built in."""
    varying: frozenset[int]
    fit: Fit | None
    interpreted: float | None
    left: frozenset[int]

    @property
    def graphs(self) -> list[Graph]:
        """What the backend compiles."""
        return [graph for graph, supported in self.parts if supported]


def make_plan(request: Request, backend: Backend) -> Plan:
    fit = None
    if request.examples:
        fit = Fit([each.integers for each in request.examples])
        request = _in_symbols(request, fit)
    lowered = _lower_for(backend, request, fit, backend.accepts_donations)
    parts = partition(lowered.graph, _supports(backend, lowered))
    # A stage that raises must leave the inputs whole, so stages take no donations.
    if parts != [(lowered.graph, True)] and lowered.graph.donations:
        lowered = _lower_for(backend, request, fit, donate=False)
        parts = partition(lowered.graph, _supports(backend, lowered))
    constants = {i: request.numbers[i] for i in lowered.guarded}
    return Plan(lowered, parts, constants, request.varying, fit, request.interpreted, request.left)


def _supports(backend: Backend, lowered: Lowered) -> Callable[[Node], bool]:
    return lambda node: lowered.left.isdisjoint(values_in(node.results)) and backend.supports(node)


def _in_symbols(request: Request, fit: Fit) -> Request:
    """An offset that follows from the sizes makes a slice, where an input would make a gather."""
    symbols = [fit.symbols[i] for i in range(len(fit.symbols.examples))]
    program = templates.with_integers(request.program, fit.integers(symbols))
    numbers, varying = list(request.numbers), set(request.varying)
    columns = list(zip(*(each.numbers for each in request.examples), strict=True))
    for each in program.instructions:
        for position, slot in enumerate(each.slots, each.first_number):
            if len(set(columns[position])) > 1 and position not in varying:
                if slot is not None and (formula := fit.formula(columns[position])) is not None:
                    numbers[position] = formula
                else:
                    varying.add(position)
    return dataclasses.replace(
        request, program=program, numbers=numbers, varying=frozenset(varying)
    )


def _lower_for(backend: Backend, request: Request, fit: Fit | None, donate: bool) -> Lowered:
    """The graph on the backend's device, with the decompositions that it wants."""
    profile = request.varying, request.outputs, request.dead_inputs
    symbols = fit.symbols.examples if fit else ()
    lowered = lower(request.program, request.numbers, *profile, donate, symbols, request.left)
    device, devices = request.devices
    graph = placed(lowered, request.placement) if request.placement else lowered.graph
    graph = dataclasses.replace(graph, device=device, devices=devices)
    errors: dict[Op, str] = {}
    if not fit and (backend.decompositions() or backend.supported_ops() is not None):
        # Its tracer takes a second to import.
        from torch_lazy.graph.passes.decompose import decompose

        graph = decompose(graph, backend.decompositions(), backend.supports, lowered.left, errors)
    elif fit and not all(map(_supports(backend, lowered), graph.nodes)):
        raise NotPolynomial("the backend lacks one of the graph's ops")
    mistakes = [f"its decomposition of {op} raised {error}" for op, error in errors.items()]
    return dataclasses.replace(lowered, graph=graph, mistakes=tuple(mistakes))

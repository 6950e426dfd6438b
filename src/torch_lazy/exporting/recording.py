"""Recording one call without running it, and what each input and output of its graph stands for."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_lazy._torch.modes import as_if_exporting, bare_kernels, no_overrides, no_user_modes
from torch_lazy.backends.base import vector_of
from torch_lazy.config import config
from torch_lazy.device import module
from torch_lazy.exporting.kept_results import compute_kept_results
from torch_lazy.exporting.python_state import PythonState, Refused
from torch_lazy.graph import Graph
from torch_lazy.lowering.lower import lower
from torch_lazy.runtime.execute.backend_data import host_copy
from torch_lazy.trace.capture import Capture, RandomOp, capturing
from torch_lazy.trace.device_state import DeviceState, NotRepeatable, state_for
from torch_lazy.trace.source_lines import is_library
from torch_lazy.trace.storage.buffer import Failure, buffer_of, is_lazy
from torch_lazy.trace.storage.layout import Layout

_READS = (
    "it reads a tensor's values, or has an op whose result's shape depends on them; return the "
    "tensor and read it outside the call, and choose with torch.where instead of a branch or a mask"
)
_CONSTANTS = bool, int, float, str, type(None)


@dataclass(frozen=True, slots=True)
class State:
    name: str
    value: Tensor
    """A copy on the CPU."""
    is_parameter: bool = False


@dataclass(frozen=True, slots=True)
class Recording:
    graph: Graph
    examples: tuple[tuple[Any, ...], dict[str, Any]]
    """The arguments and keywords, on the CPU."""
    sources: list[int | State | RandomOp]
    """For each of the graph's inputs. An integer is a position among the arguments' leaves."""
    draws: list[RandomOp]
    """All of the call's, in order."""
    writes: list[tuple[int | State, int]]
    """What the call changes, each with the output that is its new value."""
    results: list[Any]
    """The leaves of what it returns: an output's position in a tuple, or a constant."""
    structure: pytree.TreeSpec
    has_flag: bool
    """Whether the last output says if every index was in range."""

    def returned(self, outputs: Any) -> Any:
        leaves = [outputs[x[0]] if isinstance(x, tuple) else x for x in self.results]
        return pytree.tree_unflatten(leaves, self.structure)


def record(fn: Callable[..., Any], args: Any, kwargs: Any, fuses_draws: bool) -> Recording:
    with contextlib.ExitStack() as afterwards:  # Once our own references to results are gone.
        return _record(fn, args, kwargs, fuses_draws, afterwards)


def _record(
    fn: Any, args: Any, kwargs: Any, fuses_draws: bool, afterwards: contextlib.ExitStack
) -> Recording:
    leaves, structure = pytree.tree_flatten((args, kwargs))
    device = next((x.device for x in leaves if is_lazy(x)), torch.device("lazy"))
    examples = pytree.tree_map_only(Tensor, _on_host, leaves)
    # Copies, so that an argument that aliases another tensor is an input like any other.
    given = [
        x.to(device).requires_grad_(old.requires_grad) if isinstance(x, Tensor) else x
        for x, old in zip(examples, leaves, strict=True)
    ]
    module.synchronize(device)
    python = PythonState()
    with python.guarding(), _exporting(state_for(device), fuses_draws) as capture:
        python.capture = capture
        afterwards.callback(compute_kept_results, capture, python.buffers)
        args, kwargs = pytree.tree_unflatten(given, structure)
        results, returned = pytree.tree_flatten(fn(*args, **kwargs))
        results = [*map(_own_copy, results)]
    slots = {buffer: slot for slot, buffer in capture.live.items()}
    sources = _sources(capture, python, given, slots)
    changed = set(capture.program.changed)
    written = [x for x in changed.intersection(sources) if capture.live.get(x) in python.buffers]
    outputs = {*written, *(slots[buffer_of(x)] for x in results if isinstance(x, Tensor))}
    with no_user_modes():
        lowered = lower(capture.program, capture.numbers, (), outputs, (), donate=False)
        vectors = [
            State(f"scalars{i}", vector_of([capture.numbers[x] for x in positions], dtype))
            for i, (dtype, positions) in enumerate(lowered.vectors)
        ]
    place = {slot: i for i, slot in enumerate(lowered.output_slots)}
    return Recording(
        lowered.graph,
        pytree.tree_unflatten(examples, structure),
        [*(sources[slot] for slot in lowered.input_slots), *vectors],
        capture.draws,
        [(sources[slot], place[slot]) for slot in sorted(written)],
        [(place[slots[buffer_of(x)]],) if isinstance(x, Tensor) else x for x in results],
        returned,
        lowered.has_flag,
    )


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _own_copy(result: Any) -> Any:
    if is_lazy(result):
        return result.detach().clone(memory_format=torch.contiguous_format)
    if isinstance(result, _CONSTANTS):
        return result
    what = (
        "a tensor that is not lazy" if isinstance(result, Tensor) else f"a {type(result).__name__}"
    )
    raise TypeError(
        f"this call cannot be exported: it returns {what}; it may return lazy tensors and "
        f"constants, in tuples, lists and dictionaries"
    )


@contextlib.contextmanager
def _exporting(state: DeviceState, fuses_draws: bool) -> Iterator[Capture]:
    """The ops are recorded on the real buffers, which then get their data back."""
    generator, rng, capture = module.get_rng_state(), config.rng, None
    try:
        with capturing(state, module.get_rng_state) as capture, as_if_exporting():
            state.is_exporting, config.rng = True, "fused" if fuses_draws else rng
            try:
                yield capture
            finally:
                state.is_exporting, config.rng = False, rng
            is_reproducible = capture.made_every_draw()
    except NotRepeatable as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((x for x in reversed(frames) if not is_library(x.filename)), frames[0])
        raise Refused(f"{frame.filename}:{frame.lineno}", _READS) from None
    finally:
        for slot, buffer in capture.live.items() if capture else ():
            buffer.data = capture.constants.get(slot, buffer.data)  # type: ignore[union-attr]
        module.set_rng_state(generator)
    if not is_reproducible:
        why = "it draws random numbers on the CPU, or seeds, and they would be frozen"
        raise RuntimeError(f"this call cannot be exported: {why}; draw them with device='lazy'")


def _sources(
    capture: Capture, python: PythonState, given: list[Any], slots: dict[Any, int]
) -> dict[int, Any]:
    """By slot, for each input."""
    known = {buffer_of(x): i for i, x in enumerate(given) if isinstance(x, Tensor)}
    drawn = {buffer_of(each.tensor): each for each in capture.draws}
    sources: dict[int, Any] = {slots[x]: y for x, y in (known | drawn).items() if x in slots}
    names = python.names()
    for slot in capture.program.inputs:
        if slot not in sources:
            layout, data = capture.program.layouts[slot], capture.constants[slot]
            if isinstance(data, Failure):
                raise data.error()
            name, tensor = names.get(capture.live.get(slot), ("", None))  # type: ignore[arg-type]
            is_named = tensor is not None and Layout.of(tensor) is layout
            with bare_kernels(), no_overrides():
                value = host_copy(data, layout).cpu()
            is_parameter = is_named and isinstance(tensor, torch.nn.Parameter)
            sources[slot] = State(name if is_named else f"state{slot}", value, is_parameter)
    return sources

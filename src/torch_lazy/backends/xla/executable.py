"""A graph as XLA compiles it, and running the result."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from torch_lazy.backends.results import NotStarted
from torch_lazy.backends.xla import meshes
from torch_lazy.backends.xla.lower import exact_numerics, run_nodes, type_of
from torch_lazy.graph import Graph


def _output_order(graph: Graph) -> list[int]:
    """JAX pairs donors with outputs of their type in order, so those come first, as the donors."""
    donated = sorted(graph.donations, key=graph.donations.__getitem__)
    return donated + [i for i in range(len(graph.outputs)) if i not in graph.donations]


def to_stablehlo(graph: Graph, device: Any) -> jax.stages.Lowered:
    """A function that gives the outputs, and one flag if any rule has a check of its own."""

    def lazy_graph(*inputs: Array) -> tuple[list[Array], Array | None]:
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        flags = run_nodes(graph.nodes, arrays)
        outputs = [arrays[graph.outputs[i]] for i in _output_order(graph)]
        return outputs, functools.reduce(jnp.logical_and, flags) if flags else None

    inputs: Any = jax.sharding.make_single_device_sharding(device)
    outputs = inputs
    if graph.mesh:
        inputs = tuple(map(meshes.to_jax, graph.input_shardings))
        wanted = (graph.output_shardings[i] for i in _output_order(graph))
        outputs = [each and meshes.to_jax(each) for each in wanted], meshes.to_jax(graph.mesh)
    function = jax.jit(
        lazy_graph,
        in_shardings=inputs,
        out_shardings=outputs,
        donate_argnums=tuple(graph.donations.values()),
        keep_unused=True,
    )
    with exact_numerics():
        return function.lower(*map(type_of, graph.inputs))


class XlaExecutable:
    """Starts the graph and returns results that may not be ready yet."""

    def __init__(self, compiled: jax.stages.Compiled, graph: Graph) -> None:
        self.compiled = compiled
        order = _output_order(graph)
        self._places = sorted(range(len(order)), key=order.__getitem__)

    def __call__(self, *inputs: Any) -> Sequence[Array]:
        # Without this, JAX would narrow the 64-bit scalars, which arrive as NumPy arrays.
        try:
            with jax.enable_x64(True):
                results, holds = self.compiled(*inputs)
        except jax.errors.JaxRuntimeError as error:
            # XLA takes a donor away before it writes it.
            if any(isinstance(x, Array) and x.is_deleted() for x in inputs):
                raise
            raise NotStarted(str(error)) from error
        if holds is not None and not holds:
            # The core then runs the tape with PyTorch's kernels, which raise their own error.
            raise RuntimeError("an op in this graph was given values that PyTorch rejects")
        return [results[i] for i in self._places]

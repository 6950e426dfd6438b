"""A recording as a `jax.export.Exported`, which is pure: what the call changes goes in and out."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch.utils import _pytree as pytree

from torch_lazy._torch.modes import no_user_modes
from torch_lazy.backends.base import Backend
from torch_lazy.backends.xla.dtypes import TO_JAX, to_numpy
from torch_lazy.backends.xla.lower import exact_numerics, run_nodes
from torch_lazy.exporting.recording import Recording, State
from torch_lazy.graph import Graph
from torch_lazy.graph.passes.decompose import decompose
from torch_lazy.trace.capture import RandomOp

_SEED = "random_key"


def convert(recording: Recording, backend: Backend) -> jax.export.Exported:
    with no_user_modes():
        graph = decompose(recording.graph, backend.decompositions(), backend.supports)
    _refuse_what_xla_lacks(recording, graph, backend)
    writes = {x.name: (x, at) for x, at in recording.writes if isinstance(x, State)}
    initial = {name: to_numpy(each.value) for name, (each, _) in writes.items()}
    if recording.draws:
        initial[_SEED] = np.array(divmod(torch.initial_seed(), 1 << 32), np.uint32)
    leaves, structure = pytree.tree_flatten(recording.examples)
    tensors = [i for i, each in enumerate(leaves) if isinstance(each, torch.Tensor)]

    def with_state(state: dict[str, Array], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        given = dict(zip(order, jax.tree.leaves((args, kwargs)), strict=True))
        new_state, keys = {}, {}
        if recording.draws:
            key = jax.random.wrap_key_data(state[_SEED], impl="threefry2x32")
            words = jax.random.bits(key, (len(recording.draws) + 1, 2), jnp.uint32)
            new_state[_SEED] = words[-1]
            keys = {id(x): words[i].astype(jnp.int64) for i, x in enumerate(recording.draws)}

        def value_of(source: int | State | RandomOp) -> Array:
            if isinstance(source, State):
                is_given = source.name in writes
                return state[source.name] if is_given else jnp.asarray(to_numpy(source.value))
            return given[source] if isinstance(source, int) else keys[id(source)]

        arrays = dict(zip(graph.inputs, map(value_of, recording.sources), strict=True))
        run_nodes(graph.nodes, arrays)
        outputs = [arrays[each] for each in graph.outputs]
        new_state |= {name: outputs[at] for name, (_, at) in writes.items()}
        return _plain(recording.returned(outputs), (Array, bool, int, float)), new_state

    def without_state(*args: Any, **kwargs: Any) -> Any:
        return with_state({}, *args, **kwargs)[0]

    def tree_of(values: Mapping[int, Any], kind: type) -> Any:
        return _plain(pytree.tree_unflatten(map(values.get, range(len(leaves))), structure), kind)

    # JAX takes a dictionary's values in the order of its keys.
    order = jax.tree.leaves(tree_of({i: i for i in tensors}, int))
    types = {i: jax.ShapeDtypeStruct(leaves[i].shape, TO_JAX[leaves[i].dtype]) for i in tensors}
    args, kwargs = tree_of(types, jax.ShapeDtypeStruct)
    with exact_numerics():
        function = jax.jit(with_state if initial else without_state)
        exported = jax.export.export(function)(*[initial] * bool(initial), *args, **kwargs)
    vars(exported)["state"] = initial
    return exported


def _refuse_what_xla_lacks(recording: Recording, graph: Graph, backend: Backend) -> None:
    if lacking := next((x.op for x in graph.nodes if not backend.supports(x)), None):
        why = f"XLA cannot compile its {lacking}"
    elif not all(each.is_key for each in recording.draws):
        why = "it has a random op that cannot be drawn in the graph, such as randperm"
    elif not all(isinstance(target, State) for target, _ in recording.writes):
        why = "it writes to an argument, whose new value it could return instead"
    else:
        return
    raise RuntimeError(f"this call cannot be exported as StableHLO: {why}; use format='torch'")


def _plain(tree: Any, kept: Any) -> Any:
    """In the containers that JAX can serialise, with None for any leaf of another type."""
    if isinstance(tree, Mapping):
        return {name: _plain(each, kept) for name, each in tree.items()}
    if isinstance(tree, (tuple, list)):
        return (list if isinstance(tree, list) else tuple)(_plain(each, kept) for each in tree)
    if not pytree.tree_is_leaf(tree):
        return _plain(tuple(pytree.tree_leaves(tree)), kept)
    return tree if isinstance(tree, kept) else None

"""`Mesh` and `mark_sharding`. Gradients and optimizer state get their parameter's mark."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from torch_lazy._torch import library
from torch_lazy._torch.modes import bare_kernels, no_overrides
from torch_lazy.backends import transfer
from torch_lazy.backends.base import Backend, shards
from torch_lazy.backends.registry import current_backend
from torch_lazy.config import config
from torch_lazy.device.kernels import recorder_for
from torch_lazy.graph.sharding import SHARD, Sharding, axes_in
from torch_lazy.runtime import cuts, sharding
from torch_lazy.runtime.execute.backend_data import copy_to_host
from torch_lazy.trace.device_state import states
from torch_lazy.trace.storage.buffer import BackendData, Buffer, buffer_of, is_lazy
from torch_lazy.trace.storage.layout import Layout
from torch_lazy.trace.tape import lock

library.set_kernel(SHARD, "Lazy", recorder_for(SHARD))

_parameters: Any = WeakIdKeyDictionary()
"""The sharding of each marked leaf that needs a gradient."""


@dataclass(frozen=True, init=False)
class Mesh:
    """The backend's devices as a grid, with a name for each axis."""

    shape: tuple[int, ...]
    axis_names: tuple[str, ...]

    def __init__(self, shape: Sequence[int], axis_names: Sequence[str]) -> None:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        names = axes_in(axis_names)
        if not sizes or min(sizes) < 1:
            raise ValueError(f"a mesh's shape needs positive sizes, but is {sizes}")
        are_strings = all(isinstance(x, str) for x in names)
        if not (are_strings and len({*names}) == len(names) == len(sizes)):
            raise ValueError(
                f"a mesh of shape {sizes} needs a name of its own for each axis: {names}"
            )
        _backend().open_mesh(math.prod(sizes))
        vars(self).update(shape=sizes, axis_names=names)
        if not sharding.is_in_use:
            register_optimizer_step_post_hook(_mark_state)
        sharding.is_in_use = True


def _backend() -> Backend:
    backend = current_backend()
    if backend is None or not shards(backend):
        raise RuntimeError(
            f"backend {config.backend!r} cannot shard; set torch_lazy.config.backend = 'xla'"
        )
    return backend


def mark_sharding(tensor: torch.Tensor, mesh: Mesh, spec: Sequence[Any]) -> torch.Tensor:
    """Divide a lazy tensor among a mesh's devices, in place, and return it.

    For each dimension `spec` has the name of the axis that divides it, a tuple of names, or None.
    """
    if not is_lazy(tensor):
        what = f"on {tensor.device}" if isinstance(tensor, torch.Tensor) else repr(type(tensor))
        raise ValueError(f"only a lazy tensor can be sharded, and this is {what}; call .to('lazy')")
    wanted, backend = _checked(tensor.shape, mesh, spec), _backend()
    buffer = buffer_of(tensor)
    state = states[buffer.ordinal]
    if state.is_exporting:
        return tensor
    with lock, bare_kernels(), no_overrides():
        own = _mark(tensor, wanted)
        if own is not None and buffer.data is not None:
            _move(buffer, own, backend)
        elif not Layout.of(tensor).may_repeat_elements():
            tensor.copy_(SHARD(tensor, wanted.text()))
            state.tape.hints.mesh = wanted
    if tensor.requires_grad and tensor.is_leaf:
        if tensor not in _parameters:
            tensor.register_post_accumulate_grad_hook(_mark_gradient)
        _parameters[tensor] = wanted
    return tensor


def _checked(shape: torch.Size, mesh: Mesh, spec: Sequence[Any]) -> Sharding:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"expected a torch_lazy.Mesh, but got {mesh!r}")
    if not isinstance(spec, (tuple, list)) or len(spec) != len(shape):
        raise ValueError(
            f"the spec must be a tuple with an entry for each of the tensor's {len(shape)} "
            f"dimensions, but is {spec!r}"
        )
    sizes = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    unused = list(sizes)
    for dim, entry in enumerate(spec):
        names = tuple(entry) if isinstance(entry, (tuple, list)) else (entry,) * (entry is not None)
        for name in names:
            if name not in unused:
                fault = "is used twice" if name in mesh.axis_names else "is not an axis of the mesh"
                raise ValueError(
                    f"in the spec {spec!r}, {name!r} {fault}: it has {mesh.axis_names}"
                )
            unused.remove(name)
        if shape[dim] % (pieces := math.prod(map(sizes.__getitem__, names))):
            raise ValueError(
                f"dimension {dim} has size {shape[dim]}, which {entry!r} cannot divide into "
                f"{pieces} equal pieces; pad it, or give None"
            )
    return Sharding(mesh.shape, mesh.axis_names).with_spec(spec)


def _mark(tensor: torch.Tensor, wanted: Sharding) -> Sharding | None:
    """Mark its buffer, if it is all of that with the dimensions in any order. Gives the mark."""
    buffer = buffer_of(tensor)
    whole, view = buffer.layout, Layout.of(tensor)
    axes = dict(zip(zip(view.shape, view.stride, strict=True), wanted.spec, strict=False))
    own = wanted.with_spec([axes.get(each) for each in zip(whole.shape, whole.stride, strict=True)])
    if view.dtype is not whole.dtype or view.nbytes != whole.nbytes or not view.dense:
        return None
    if sum(map(len, own.spec)) != sum(map(len, wanted.spec)):
        return None
    if sharding.marks.get(buffer) != own:
        with lock:
            states[buffer.ordinal].release_shells()  # So that no later result gets this buffer.
        sharding.marks[buffer] = own
    return own


def _move(buffer: Buffer, wanted: Sharding, backend: Backend) -> None:
    state = states[buffer.ordinal]
    if (run := state.unfinished) and buffer in run.live.values():
        cuts.wait_for_run(state)
    data = state.for_write(buffer)
    if isinstance(data, BackendData):
        data = data.data if data.backend is backend else copy_to_host(data, buffer.layout)
    elif not isinstance(data, torch.Tensor):
        return
    moved = transfer.shard(backend, data, wanted)
    state.replace(buffer, BackendData(config.backend, backend, moved))


def _mark_gradient(parameter: Any) -> None:
    if is_lazy(parameter):
        _mark(parameter, _parameters[parameter])  # `Module.to` may have given it another buffer.
    if is_lazy(parameter.grad):
        _mark(parameter.grad, _parameters[parameter])


def _mark_state(optimizer: torch.optim.Optimizer, *step: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, torch.Tensor) and (wanted := _parameters.get(parameter)):
            for each in state.values():
                if is_lazy(each) and each.shape == parameter.shape:
                    _mark(each, wanted)

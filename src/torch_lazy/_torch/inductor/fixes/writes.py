"""How Inductor writes to a part of a tensor. Only a compile imports this."""

import dataclasses
import math
from typing import Any
from unittest import mock

import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.dependencies import MemoryDep
from torch._inductor.fx_passes import reinplace
from torch._inductor.scheduler import Scheduler

from torch_lazy._torch.dispatch import aten
from torch_lazy._torch.tensors import examples

LARGE_TENSOR = 1 << 14

_lower_copy = lowering.lowerings[aten.copy_.default]
_lower_put = lowering.index_put_impl_
_may_fuse_write = Scheduler.fusable_weak_dep
_may_fuse = Scheduler.can_fuse
_may_reuse = PythonWrapperCodegen.can_reuse


def patches() -> list[Any]:
    """In place where that saves a pass, and never by a loop that also reads other elements.

    Left alone, Inductor makes one loop of `u[0] = 1; u[1:] = u[:-1] * 2`, which reads what it has
    just written.
    """
    table, scatter = reinplace.inplaceable_ops, reinplace._generalized_scatter
    checks = {scatter: _is_worth_it}
    checks |= dict.fromkeys([aten.index_put.default, aten._unsafe_index_put.default], _is_writable)
    in_place = {op: dataclasses.replace(table[op], extra_check=x) for op, x in checks.items()}
    return [
        mock.patch.dict(table, in_place),
        mock.patch.dict(lowering.lowerings, {aten.copy_.default: _copy}),
        mock.patch.object(lowering, "index_put_impl_", _put),
        mock.patch.object(Scheduler, "fusable_weak_dep", _reads_only_what_it_replaces),
        mock.patch.object(Scheduler, "can_fuse", _keeps_scatters_apart),
        mock.patch.object(PythonWrapperCodegen, "can_reuse", _reuses_only_own_memory),
    ]


def _is_writable(write: Any) -> bool:
    """Whether each element of its target has a place of its own, as a broadcast's do not."""
    if _changes_dtype(write.args[0]):
        return False
    target, extent = write.args[0].meta["val"], 1
    steps = zip(examples(target.stride()), examples(target.shape), strict=True)
    for stride, size in sorted(steps):
        if size > 1 and stride < extent:
            return False
        extent += stride * (size - 1)
    return True


def _changes_dtype(view: Any) -> bool:
    """Inductor can only read through a view as another dtype."""
    while getattr(view.target, "is_view", False) and view.target is not aten.view.dtype:
        view = view.args[0]
    return view.target is aten.view.dtype


def _is_worth_it(scatter: torch.fx.Node) -> bool:
    """Inductor would rewrite a whole tensor under a mask, even for one row of a large one."""
    is_large = math.prod(examples(scatter.meta["val"].shape)) >= LARGE_TENSOR
    return _is_writable(scatter) and (is_large or reinplace.should_reinplace_scatter(scatter))


def _apart_from(target: Any, value: Any) -> Any:
    """A value that reads the target gets a loop of its own, for the scheduler to merge if safe."""
    if not isinstance(value, ir.TensorBox) or value is target:
        return value
    target.realize()
    loop = lowering.clone(value)
    if target.get_name() not in loop.get_read_names():
        return value
    loop.realize()
    return loop


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    return _lower_copy(target, _apart_from(target, source), non_blocking)


def _put(target: Any, indices: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(target, ir.TensorBox) and _is_stored(target):
        indices, values = [_apart_from(target, x) for x in indices], _apart_from(target, values)
    return _lower_put(target, indices, values, *args, **kwargs)


def _is_stored(value: Any) -> bool:
    while isinstance(value, (ir.MutableBox, ir.BaseView)):
        value = value.data
    return isinstance(value, ir.Buffer)


def _reads_only_what_it_replaces(scheduler: Any, dependency: Any, reader: Any, writer: Any) -> bool:
    """Its own test misses the reads of a buffer that an earlier write has given a new name."""
    if not _may_fuse_write(scheduler, dependency, reader, writer):
        return False
    real_name = scheduler.mutation_real_name
    (write,) = (x for x in writer.read_writes.writes if x.name == dependency.mutating_buf)
    return all(
        (read.index, read.size) == (write.index, write.size)
        for read in reader.read_writes.reads
        if isinstance(read, MemoryDep) and real_name.get(read.name) == real_name[write.name]
    )


def _keeps_scatters_apart(scheduler: Any, a: Any, b: Any, *args: Any, **kwargs: Any) -> bool:
    """A loop that reads a tensor may not join one that writes to it at computed indices."""
    real_name = scheduler.mutation_real_name
    for writer, reader in ((a, b), (b, a)):
        writes = (x for x in writer.read_writes.writes if isinstance(x, MemoryDep))
        targets = {real_name.get(x.name, x.name) for x in writes if x.is_indirect()}
        reads = (x for each in reader.get_nodes() for x in each.read_writes.reads)
        if targets and any(real_name.get(x.name, x.name) in targets for x in reads):
            return False
    return bool(_may_fuse(scheduler, a, b, *args, **kwargs))


def _reuses_only_own_memory(wrapper: Any, old: Any, successor: Any = None) -> bool:
    """A loop may not write over its part of a `cat`, whose memory is given away meanwhile."""
    spec = successor and old.node and old.node.get_output_spec()
    return not isinstance(spec, ir.NonOwningLayout) and _may_reuse(wrapper, old, successor)

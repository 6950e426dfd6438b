"""A recording as a `torch.export.ExportedProgram`."""

from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from torch_lazy._torch.dispatch import aten
from torch_lazy._torch.modes import no_user_modes
from torch_lazy.exporting.recording import Recording, State
from torch_lazy.trace.capture import RandomOp


def convert(recording: Recording) -> "torch.export.ExportedProgram":
    graph = recording.graph.to_fx().forward
    written = {x.name for x, _ in recording.writes if isinstance(x, State)}

    class Program(nn.Module):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            leaves = pytree.tree_leaves((args, kwargs))

            def value_of(source: int | State | RandomOp) -> Any:
                if isinstance(source, State):
                    owner, _, name = source.name.rpartition(".")
                    return getattr(self.get_submodule(owner), name)
                return leaves[source] if isinstance(source, int) else drawn[id(source)]

            drawn = {id(each): each.draw() for each in recording.draws}
            outputs = graph(*map(value_of, recording.sources))
            if recording.has_flag:
                aten._assert_async.msg(outputs[-1], "an index or another value is out of range")
            for target, position in recording.writes:
                value_of(target).copy_(outputs[position])
            return recording.returned(outputs)

    with no_user_modes():
        program = Program()
        sources = *recording.sources, *(target for target, _ in recording.writes)
        for each in sources:
            if isinstance(each, State):
                _register(program, each, each.is_parameter and each.name not in written)
        return torch.export.export(program, *recording.examples, strict=False)


def _register(owner: nn.Module, state: State, is_parameter: bool) -> None:
    *path, name = state.name.split(".")
    for part in path:
        if part not in dict(owner.named_children()):
            owner.add_module(part, nn.Module())
        owner = owner.get_submodule(part)
    if is_parameter:
        owner.register_parameter(name, nn.Parameter(state.value, requires_grad=False))
    else:
        owner.register_buffer(name, state.value)

"""A backend with a fault, in a module of its own so that a reproducing script can import it."""

import torch

import torch_lazy


class CosineForSine(torch_lazy.Backend):
    def compile(self, graph):
        module = graph.to_fx()
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default
        module.recompile()
        return module

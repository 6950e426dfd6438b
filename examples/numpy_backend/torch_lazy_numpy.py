"""A torch_lazy backend that keeps its data in NumPy arrays and knows nine ops."""

import numpy as np
import torch

import torch_lazy

aten = torch.ops.aten

KERNELS = {
    aten.add.Tensor: lambda a, b, alpha=1: a + alpha * b,
    aten.mul.Tensor: np.multiply,
    aten.mm.default: np.matmul,
    aten.tanh.default: np.tanh,
    aten.permute.default: np.transpose,
    aten.reshape.default: np.reshape,
    aten.select.int: lambda a, dim, index: np.take(a, index, axis=dim),
    aten.cat.default: np.concatenate,  # It takes a tuple of values.
    aten.max.dim: lambda a, dim, keepdim=False: (  # It gives a tuple of results.
        a.max(dim, keepdims=keepdim),
        a.argmax(dim, keepdims=keepdim),
    ),
}


def look_up(argument, arrays):
    if isinstance(argument, tuple):
        return tuple(look_up(item, arrays) for item in argument)
    return arrays[argument] if isinstance(argument, torch_lazy.Value) else argument


class NumpyBackend(torch_lazy.Backend):
    def upload(self, tensor, device):
        return tensor.numpy()

    def download(self, data):
        return torch.from_numpy(data)

    def supported_ops(self):
        return KERNELS.keys()

    def supports(self, node):
        # NumPy promotes dtypes by other rules, so leave all but float32 to PyTorch.
        return node.op in KERNELS and all(x.dtype is torch.float32 for x in node.operands)

    def compile(self, graph):
        def run(*inputs):
            arrays = dict(zip(graph.inputs, inputs, strict=True))
            for node in graph.nodes:
                made = KERNELS[node.op](*look_up(node.args, arrays), **node.kwargs)
                if isinstance(node.results, tuple):
                    arrays.update(zip(node.results, map(np.asarray, made), strict=True))
                else:
                    arrays[node.results] = np.asarray(made)
            torch_lazy.metrics.increment("NumpyKernels", len(graph.nodes))
            return [arrays[value] for value in graph.outputs]

        return run

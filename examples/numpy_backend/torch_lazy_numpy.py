"""A torch_lazy backend that keeps its data in NumPy arrays and knows seven ops."""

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
}


class NumpyBackend(torch_lazy.Backend):
    def upload(self, tensor, device):
        return tensor.numpy()

    def download(self, data):
        return torch.from_numpy(data)

    def supported_ops(self):
        return KERNELS.keys()

    def supports(self, node):
        # NumPy promotes dtypes by other rules, so leave all but float32 to PyTorch.
        return node.op in KERNELS and all(
            value.dtype is torch.float32 for value in (node.results, *node.operands)
        )

    def compile(self, graph):
        def run(*inputs):
            arrays = dict(zip(graph.inputs, inputs, strict=True))
            for node in graph.nodes:
                args = [arrays[x] if isinstance(x, torch_lazy.Value) else x for x in node.args]
                arrays[node.results] = np.asarray(KERNELS[node.op](*args, **node.kwargs))
            torch_lazy.metrics.increment("NumpyKernels", len(graph.nodes))
            return [arrays[value] for value in graph.outputs]

        return run

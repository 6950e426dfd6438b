"""TorchInductor: fused, vectorised and threaded C++ kernels."""

import torch

from torch_lazy._torch.dispatch import aten
from torch_lazy.backends.base import Backend, BackendUnavailable, Executable
from torch_lazy.backends.inductor_faults import gets_wrong, reworded
from torch_lazy.graph import Graph, Node

_OPTIONS = {
    # Round to bfloat16 and float16 wherever eager does.
    "emulate_precision_casts": True,
    # It folds `x * 0` to zeros, which loses the NaN that an infinite `x` gives.
    "joint_graph_constant_folding": False,
    # Without these, an ATen kernel whose strides differ from its meta kernel's is misread.
    "size_asserts": True,
}


class InductorBackend(Backend):
    accepts_donations = True

    def supports(self, node: Node) -> bool:
        return not gets_wrong(node)

    def compile(self, graph: Graph) -> Executable:
        # This takes seconds, which a program that compiles nothing should not pay.
        from torch_lazy._torch import inductor

        if not inductor.has_cpp_compiler():
            raise BackendUnavailable(
                "Inductor needs a C++ compiler and found none; install g++ or name one in CXX"
            )

        def make_inputs() -> list[torch.Tensor]:
            return [
                torch.empty_strided(value.shape, stride, dtype=value.dtype)
                for value, stride in zip(graph.inputs, graph.input_strides, strict=True)
            ]

        compiled = inductor.compile_module(_writing_in_place(graph), make_inputs, _OPTIONS)
        donations = sorted(graph.donations.items())

        def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
            outputs = list(compiled(*inputs))
            for output, donor in donations:
                outputs.insert(output, inputs[donor])
            return outputs

        return run


def _writing_in_place(graph: Graph) -> torch.fx.GraphModule:
    """The graph with each donated output copied into its donor, and no longer returned.

    Inductor turns such a final copy into a store by the kernel that computes the value.
    """
    module = reworded(graph).to_fx()
    inputs = module.graph.find_nodes(op="placeholder")
    end = module.graph.output_node()
    outputs = list(end.args[0])  # type: ignore[arg-type]
    with module.graph.inserting_before(end):
        for output, donor in graph.donations.items():
            module.graph.call_function(aten.copy_.default, (inputs[donor], outputs[output]))
    end.args = (tuple(node for i, node in enumerate(outputs) if i not in graph.donations),)
    module.recompile()
    return module
